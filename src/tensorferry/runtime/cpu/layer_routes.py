"""While a model trains on a CPU, lead some of torch's own layers to faster arithmetic.

A subclass would need no hook, but quantization and other tools look for torch's exact classes.
"""

from typing import Any

from torch import nn

from tensorferry.runtime.cpu.onednn_linear import is_mkl_held_back, mark_for_onednn

# A numbered hook could overwrite one that came in a pickle.
_ROUTE_HOOK = "route"


def route_layers(model: nn.Module, is_routed: bool) -> None:
    """The model's `further_routes`, if any, give a pre-hook for other classes of layer."""
    marks = {nn.Linear: mark_for_onednn if is_mkl_held_back() else None, **getattr(model, "further_routes", {})}
    for layer in model.modules():
        hooks: Any = layer._forward_pre_hooks
        hooks.pop(_ROUTE_HOOK, None)
        if is_routed and (mark := marks.get(type(layer))):
            hooks[_ROUTE_HOOK] = mark
