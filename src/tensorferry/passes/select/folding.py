"""Remove what only training needs: dropout, and batch norms that the layer before them can absorb."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from tensorferry.ir.builder import Builder
from tensorferry.ir.graph import Layer, Node, Target, Value, Weight, apply_layout
from tensorferry.ir.rewrite import set_call
from tensorferry.runtime.common.batch_norms import FixedBatchNorm, refuse_batch_statistics, track_biased_variance
from tensorferry.runtime.common.layers import SharedDropout, active_rate

NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, FixedBatchNorm)
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, SharedDropout)
# The rank at which a layer's outputs are a norm's channels, and the axis of its weight that counts them.
WEIGHTED: dict[Target, tuple[int, int]] = {
    nn.Linear: (2, 0),
    nn.Conv1d: (3, 0),
    nn.Conv2d: (4, 0),
    nn.Conv3d: (5, 0),
    nn.ConvTranspose1d: (3, 1),
    nn.ConvTranspose2d: (4, 1),
    nn.ConvTranspose3d: (5, 1),
}


def layer_of(node: Node | None, *kinds: Target) -> Layer | None:
    return node.target if node and _is_ordinary(node.target, *kinds) else None  # type: ignore[return-value]


def _is_ordinary(layer: object, *kinds: Target) -> bool:
    """Any other adjustment changes what the layer does in eval mode, as dropout that always drops."""
    harmless = {refuse_batch_statistics, track_biased_variance}
    return isinstance(layer, Layer) and layer.kind in kinds and harmless.issuperset(layer.adjustments)


def remove_dropout(build: Builder, node: Node) -> Value | None:
    for name, item in node.args.items():
        rate = item.made_by(active_rate) if isinstance(item, Value) else None
        if rate and _is_ordinary(rate.args["layer"], *_DROPOUTS):
            set_call(node, node.args | {name: 0.0})
    return node.args["input"] if layer_of(node, *_DROPOUTS) else None


class NormFolder:
    def __init__(self) -> None:
        self._folded: dict[tuple[Layer, Layer], Layer] = {}

    def visit(self, build: Builder, node: Node) -> Value | None:
        if (norm := layer_of(node, *NORMS)) is None:
            return None
        x = node.args["input"]
        if (layer := layer_of(x.node, *WEIGHTED)) is None or len(x.uses) > 1:
            return None
        (rank, axis), weight, mean = WEIGHTED[layer.kind], layer.weights["weight"], norm.weights["running_mean"]
        # Scaled weights could leave the range of a 16-bit type.
        is_wide = weight.dtype == mean.dtype and weight.dtype in (torch.float32, torch.float64)
        if x.rank != rank or not is_wide or mean.sizes != (weight.sizes or ())[axis : axis + 1]:
            return None
        # An infinite scale would give NaN in other places once it is folded.
        if not _scale(norm).isfinite().all():
            return None
        if (layer, norm) not in self._folded:
            self._folded[layer, norm] = _fold(layer, norm, axis)
        return build.call(self._folded[layer, norm], x.node.args["input"])


def _fold(layer: Layer, norm: Layer, axis: int) -> Layer:
    folded = Layer(layer.kind, layer.path, layer.args, {k: v for k, v in layer.options.items() if k != "bias"})

    def stored(like: Value, compute: Callable[[], Tensor]) -> Value:
        dtype = like.dtype
        assert isinstance(dtype, torch.dtype)
        return Value(
            dtype, like.sizes, weight=Weight("", (), lambda: compute().to(dtype), trainable=False, owner=folded)
        )

    folded.weights = {
        "weight": stored(layer.weights["weight"], partial(_folded_weight, layer, norm, axis)),
        "bias": stored(norm.weights["running_mean"], partial(_folded_bias, layer, norm)),
    }
    return folded


def _folded_weight(layer: Layer, norm: Layer, axis: int) -> Tensor:
    weight = read_weight(layer, "weight")
    return weight * _scale(norm).reshape(-1, *[1] * (weight.dim() - axis - 1))


def _folded_bias(layer: Layer, norm: Layer) -> Tensor:
    return (read_weight(layer, "bias") - read_weight(norm, "running_mean")) * _scale(norm) + read_weight(norm, "bias")


def _scale(norm: Layer) -> Tensor:
    return read_weight(norm, "weight", 1.0) * torch.rsqrt(read_weight(norm, "running_var") + norm.options["eps"])


def read_weight(layer: Layer, name: str, absent: float = 0.0) -> Tensor:
    weight = layer.weights[name].weight if name in layer.weights else None
    return (torch.tensor(absent) if weight is None else apply_layout(weight.read(), weight.layout)).double()
