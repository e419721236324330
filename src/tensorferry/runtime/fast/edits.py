"""Tell whether a model is still as it was converted, since only then is each call known to do what the last did."""

import hashlib
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from operator import is_
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tensorferry.runtime.fast.repeated_calls import tensor_guard

BLANK_DIGEST = "0" * 16


def source_digest(texts: Iterable[str]) -> str:
    """Of model.py, with the blank digest in place of this one, and of ops.py."""
    return hashlib.sha256("".join(texts).encode()).hexdigest()[: len(BLANK_DIGEST)]


def is_source_unedited(model_class: type[nn.Module], digest: str) -> bool:
    try:
        files = (inspect.unwrap(model_class.forward).__globals__["__file__"], __file__)
        return source_digest(Path(file).read_text("utf-8").replace(digest, BLANK_DIGEST) for file in files) == digest
    except (KeyError, OSError, UnicodeError):
        return False


class ConvertedCode:
    """The classes and functions of model.py and ops.py, as they were imported."""

    def __init__(self, model_class: type[nn.Module], model_globals: Mapping[str, Any]) -> None:
        homes = (model_class.__module__, __name__)
        defined = [item for item in (model_class, *model_globals.values(), *globals().values()) if type(item) is type]
        self._classes = [kind for kind in defined if kind.__module__ in homes and issubclass(kind, nn.Module)]
        self.namespaces: list[Mapping[str, Any]] = [globals(), *map(vars, self._classes)]
        self._functions = self._current_functions()

    def is_all_that_runs_in(self, model: nn.Module) -> bool:
        """The model's own hooks do not matter, since they run outside its `forward`."""
        shared = torch.nn.modules.module
        hooks = [*shared._global_forward_hooks.values(), *shared._global_forward_pre_hooks.values()]
        for module in model.modules():
            kind, home = type(module), getattr(type(module).forward, "__globals__", {}).get("__name__", "")
            is_torchs = all(name.startswith("torch.nn.modules.") for name in (kind.__module__, home))
            # A snapshot would miss a write to a tensor that is neither a parameter nor a buffer.
            has_strays = any(callable(item) or isinstance(item, Tensor) for item in vars(module).values())
            if not (is_torchs or kind in self._classes) or module.training or has_strays:
                return False
            hooks += [] if module is model else [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        return all(hook in self._functions for hook in hooks) and self._current_functions() == self._functions

    def _current_functions(self) -> list[Callable[..., Any]]:
        items = [item for namespace in self.namespaces for item in namespace.items()]
        return [item for name, item in items if callable(item) and (name == "__call__" or not name.startswith("__"))]


class ModelSnapshot:
    """Notices any change of an attribute, a hook, a class or a weight."""

    def __init__(self, model: nn.Module, weights: Sequence[Tensor], code: ConvertedCode) -> None:
        self._parts, self._weights = list(model.modules())[1:], weights
        self._kinds = [type(model), *map(type, self._parts)]
        shared, attributes = torch.nn.modules.module, [vars(model), *map(vars, self._parts)]
        holders: list[Any] = [item for each in attributes for item in each.values() if isinstance(item, dict | list)]
        holders += [shared._global_forward_hooks, shared._global_forward_pre_hooks, *attributes, *code.namespaces]
        holders += [vars(kind) for kind in set(self._kinds)]
        self._empty = [holder for holder in holders if not holder]
        self._contents = [holder if isinstance(holder, list) else holder.values() for holder in holders if holder]
        self._contents.append([self._empty])  # Anything that is added or removed moves this last item.
        self._items = list(chain.from_iterable(self._contents))
        self._are_alike, self._places = tensor_guard(weights), self._current_places()

    def holds_for(self, model: nn.Module) -> bool:
        return (
            not any(self._empty)
            and all(map(is_, chain.from_iterable(self._contents), self._items))
            and self._kinds == [type(model), *map(type, self._parts)]
            and self._are_alike(*self._weights)
            and self._places == self._current_places()
        )

    def _current_places(self) -> list[Any]:
        """While a layer watches its weights, any write moves them."""
        return [*map(torch._C._data_address, self._weights), *map(Tensor.storage_offset, self._weights)]  # type: ignore[attr-defined]
