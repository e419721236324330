"""The base class of converted models, and the boundary at which they take their inputs."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from tensorferry.runtime.common.devices import without_tf32
from tensorferry.runtime.common.stored_values import refuse_overflow, unloaded_constants
from tensorferry.runtime.cpu.freed_memory import keep_freed_memory
from tensorferry.runtime.cpu.layer_routes import route_layers


class Input(NamedTuple):
    """An input as the original model declares it. `argument` is its name in `forward`, if that differs."""

    name: str
    dtype: torch.dtype | type[bytes]
    shape: tuple[int | None, ...] | None
    argument: str | None = None
    sequence: bool = False  # a list of such tensors
    optional: bool = False  # may be None
    exact: bool = False  # holds ids or the like, so it is never rounded to 16 bits
    quantization: tuple[float, int] | None = None  # the scale and zero point by which integers stand for its floats


class Block(nn.Module):
    """A module that knows its device and dtype, for the tensors that its `forward` makes."""

    placement: Tensor

    def __init__(self) -> None:
        super().__init__()
        # An empty tensor that follows .to() and .double(), even in a module without weights.
        self.register_buffer("placement", torch.empty(0, dtype=torch.float32), persistent=False)

    @property
    def device(self) -> torch.device:
        return self.placement.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that stands for the original model's float32."""
        return self.placement.dtype

    @property
    def exact_dtype(self) -> torch.dtype:
        """The dtype for floats that hold ids, positions or sizes."""
        return torch.float64 if self.dtype == torch.float64 else torch.float32


class ConvertedModule(Block):
    """Takes tensors or NumPy arrays, by position or by their original names, and checks them."""

    training_refusal: str | None = None  # why the model cannot train as the original did
    exact_buffers: Sequence[str] = ()  # the weights that are never rounded to 16 bits
    allow_tf32 = False  # whether cuDNN may round in eval mode, as it may in training
    _routes_layers = False

    def __init__(self, inputs: Sequence[Input], outputs: Sequence[str]) -> None:
        super().__init__()
        self.declared_inputs = list(inputs)
        self.input_names = [declared.name for declared in inputs]
        self.output_names = list(outputs)
        self._loaded_keys: set[str] | None = set()  # None once nothing is missing
        self.register_forward_pre_hook(_accept_inputs, with_kwargs=True)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            if self.training and self.placement.is_cpu:
                keep_freed_memory()
                # Not in `train`, which Lightning does not call after validation.
                self._route_layers(True)
            elif not (self.training or self.allow_tf32 or self.placement.is_cpu):
                with without_tf32():
                    return super().__call__(*args, **kwargs)
        return super().__call__(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        if mode and self.training_refusal:
            raise RuntimeError(self.training_refusal)
        self._route_layers(mode and self._routes_layers)
        return super().train(mode)

    def _route_layers(self, is_routed: bool) -> None:
        if is_routed != self._routes_layers:
            route_layers(self, is_routed)
            self._routes_layers = is_routed

    def free_statistics(self, norm_momentum: float | None = None) -> Self:
        """Let every fixed batch norm follow the batch in training. The momentum is as Keras counts it."""
        fixed: list[Any] = [module for module in self.modules() if hasattr(module, "free_statistics")][1:]
        # Those without a momentum come first, so that a refusal changes nothing.
        for norm in sorted(fixed, key=lambda norm: norm.momentum is not None):
            norm.free_statistics(norm_momentum)
            norm.train(self.training)
        return self

    def regularization_loss(self) -> Tensor:
        """What the original adds to its loss. Here, the terms that the last call gave."""
        if torch.is_grad_enabled() and any(getattr(module, "lacks_gradient", False) for module in self.modules()):
            raise RuntimeError(
                "A layer gave its loss without gradients, so that loss would not train. Checkpoint with "
                "use_reentrant=False, put a part that is not to train in eval(), or call this under no_grad() too."
            )
        losses = (loss for module in self.modules() for loss in getattr(module, "latest_losses", ()))
        return sum(losses, torch.zeros((), dtype=self.exact_dtype, device=self.device))

    def apply_constraints(self) -> None:
        """Call this after each step of the optimizer. A model with constraints on its weights overrides it."""

    def reset_states(self) -> None:
        """Make each layer that keeps a state from call to call forget it."""
        stateful: list[Any] = [module for module in self.modules() if hasattr(module, "reset_states")][1:]
        for layer in stateful:
            layer.reset_states()

    def adopt(self, weights: Mapping[str, Tensor]) -> Self:
        """Take these tensors as the weights, without copying them, and switch to eval mode."""
        self.load_state_dict(weights, assign=True)
        device = next((weight.device for weight in weights.values()), None)
        for block in self.modules():
            if isinstance(block, Block):
                block.placement = torch.empty(0, dtype=self.dtype, device=device)
        return self.eval()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if self._loaded_keys is not None:
            self._loaded_keys |= {key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)}
            if not unloaded_constants(self, self._loaded_keys):
                self._loaded_keys = None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        dtype = fn(self.placement).dtype
        if dtype == torch.float16 and self.dtype != dtype:
            refuse_overflow(self)
        kept = {key: attrgetter(key)(self).data for key in self.exact_buffers if dtype.itemsize < 4}
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for key, values in kept.items():
            attrgetter(key)(self).data = values.to(self.device)
        return self


def _accept_inputs(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if model._loaded_keys is not None and not torch.compiler.is_compiling():
        if missing := unloaded_constants(model, model._loaded_keys):
            raise RuntimeError(
                f"these constants of the model were never loaded, and hold only zeros: {', '.join(missing[:5])}. "
                "Use load() in place of Model(), or give it a whole state_dict."
            )
        model._loaded_keys = None
    given = [_accept(model, declared, value) for declared, value in zip(model.declared_inputs, args, strict=False)]
    by_name = {key: declared for declared in model.declared_inputs for key in (declared.name, declared.argument)}
    named = {}
    for key, value in kwargs.items():
        if key in by_name:
            named[by_name[key].argument or key] = _accept(model, by_name[key], value)
        else:
            named[key] = value
    return (*given, *args[len(given) :]), named


def _accept(model: Any, declared: Input, value: Any) -> Any:
    if isinstance(value, torch.fx.Proxy) or (declared.optional and value is None):
        return value
    if declared.sequence:
        if not isinstance(value, list | tuple):
            raise ValueError(f"input {declared.name!r} must be a list of tensors")
        return [_accept(model, Input(declared.name, declared.dtype, declared.shape), item) for item in value]
    if isinstance(declared.dtype, torch.dtype):
        value = _accept_numbers(model, declared, declared.dtype, value)
    else:
        value = _accept_strings(declared.name, value)
    shape = declared.shape
    if shape is not None and (
        len(shape) != value.ndim or any(size is not None and size != value.shape[i] for i, size in enumerate(shape))
    ):
        message = f"input {declared.name!r} has shape {tuple(value.shape)}, but the model takes {shape}"
        if len(shape) == value.ndim and shape[0] not in (None, value.shape[0]):
            message += f". It was exported at a fixed batch size of {shape[0]}: feed that, or export it with a free one"
        raise ValueError(message)
    return value


def _accept_numbers(model: Any, declared: Input, dtype: torch.dtype, value: Any) -> Tensor:
    name = declared.name
    if isinstance(value, Tensor):
        tensor = value
    else:
        array = np.array(value, order="C")
        if array.dtype.type.__module__ == "ml_dtypes":
            array = array.astype(np.float32 if "float" in array.dtype.name else np.int8)
        if array.dtype.kind not in "biufc":
            raise ValueError(f"input {name!r} holds {array.dtype}, but the model takes {dtype}")
        tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False)).to(model.device)
    if declared.quantization and not tensor.is_floating_point():
        tensor = (tensor.float() - declared.quantization[1]) * declared.quantization[0]
    # FSDP's mixed precision has narrowed the inputs and the parameters, but not the module.
    is_mixed = tensor.dtype in (torch.float16, torch.bfloat16) and hasattr(model, "unshard")
    floats = tensor.dtype if is_mixed else model.dtype
    if dtype == torch.float32 or (dtype.is_floating_point and floats != torch.float32):
        dtype = model.exact_dtype if declared.exact else floats
    is_readable = not (tensor.is_meta or torch.compiler.is_compiling())
    is_narrow = declared.exact and tensor.dtype == floats != dtype
    if is_narrow and is_readable and (tensor.abs() >= 2 / torch.finfo(tensor.dtype).eps).any():
        raise ValueError(f"input {name!r} holds ids, which {tensor.dtype} has rounded. Feed integers or float32")
    if tensor.dtype == dtype:
        return tensor
    if _number_kind(tensor.dtype) > _number_kind(dtype) and tensor.numel():
        raise ValueError(f"input {name!r} holds {tensor.dtype}, but the model takes {dtype}")
    converted = tensor.to(dtype)
    may_round = dtype.is_complex or (dtype.is_floating_point and (dtype.itemsize > 2 or tensor.is_floating_point()))
    if is_readable and declared.dtype == torch.float64 and dtype.itemsize == 2:
        # The conversion follows ids only in float32, so whole numbers here may be ids.
        may_round = may_round and bool(tensor.frac().any())
    if is_readable and not may_round and not torch.equal(converted.double(), tensor.double()):
        raise ValueError(f"input {name!r} holds numbers that do not fit {dtype}")
    return converted


def _number_kind(dtype: torch.dtype) -> int:
    """The order of `torch.can_cast`, which the compiler cannot trace."""
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _accept_strings(name: str, value: Any) -> np.ndarray:
    array = np.array(value, dtype=object)
    if not all(isinstance(item, bytes | str) for item in array.flat):
        raise ValueError(f"input {name!r} must hold bytes or str")
    return string_array([item.encode() if isinstance(item, str) else bytes(item) for item in array.flat], array.shape)


def string_array(items: Sequence[bytes], shape: Sequence[int]) -> np.ndarray:
    return np.array(items, dtype=object).reshape(shape)
