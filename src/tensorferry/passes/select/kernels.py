"""Choose faster forms of convolutions, linear layers, GRUs and pools, and let them do their own padding."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from tensorferry.ir.builder import Builder
from tensorferry.ir.graph import Graph, Layer, Node, Target, Value, is_literal, layers_of
from tensorferry.ir.rewrite import set_call
from tensorferry.passes.recover.spelling import compact
from tensorferry.passes.select.folding import layer_of
from tensorferry.runtime.common.padding import pad_same, per_axis
from tensorferry.runtime.common.pooling import max_pool
from tensorferry.runtime.fast.fast_gru import PackedGRU
from tensorferry.runtime.fast.fast_layers import (
    PackedConv2d,
    PackedLinear,
    fast_max_pool,
    mean_of_pixels,
)
from tensorferry.runtime.fast.fast_quantized import PackedQuantizedConv2d, PackedQuantizedLinear
from tensorferry.runtime.tflite.quantized_layers import QuantizedConv2d, QuantizedLinear

_QUANTIZED: dict[Target, Target] = {QuantizedConv2d: PackedQuantizedConv2d, QuantizedLinear: PackedQuantizedLinear}


def choose_kernels(graph: Graph) -> None:
    for node in graph.walk():
        for recurrent in layers_of(node):
            if recurrent.kind is nn.GRU and not recurrent.options.get("bidirectional"):
                recurrent.kind = PackedGRU
        if (layer := layer_of(node, nn.Conv2d, nn.Linear)) and layer.weights["weight"].dtype == torch.float32:
            layer.kind = PackedConv2d if layer.kind is nn.Conv2d else PackedLinear
        elif layer := layer_of(node, *_QUANTIZED):
            layer.kind = _QUANTIZED[layer.kind]
        elif (arguments := _max_pool_arguments(node)) is not None:
            set_call(node, arguments, fast_max_pool)
        elif _is_mean_of_pixels(node):
            kept = {"keepdim": True} if node.args.get("keepdim") else {}
            set_call(node, {"x": node.args["input"]} | kept, mean_of_pixels)


def _is_mean_of_pixels(node: Node) -> bool:
    if node.target is not torch.mean or set(node.args) - {"input", "dim", "keepdim"}:
        return False
    x, axes = node.args["input"], node.args.get("dim")
    if x.dtype != torch.float32 or x.rank != 4 or not (isinstance(axes, list | tuple) and is_literal(axes)):
        return False
    return sorted(axis % 4 for axis in axes) == [2, 3]


def _max_pool_arguments(node: Node) -> dict[str, Any] | None:
    if node.target not in (max_pool, F.max_pool2d) or node.output.dtype != torch.float32:
        return None
    (x, *settings), given = node.args.values(), node.args
    if x.rank != 4 or not is_literal(settings):
        return None
    if node.target is max_pool:
        kernel, stride, padding = settings
    elif set(given) <= {"input", "kernel_size", "stride", "padding"}:
        kernel, stride = given["kernel_size"], given.get("stride") or given["kernel_size"]
        padding = [(amount, amount) for amount in per_axis(given.get("padding", 0), 2)]
    else:
        return None
    padding = padding if isinstance(padding, str) else tuple(map(tuple, padding))
    return {"x": x, "kernel": compact(per_axis(kernel, 2)), "stride": compact(per_axis(stride, 2)), "padding": padding}


class PaddingFolder:
    def __init__(self) -> None:
        self._padded: dict[tuple[Layer, Any], Layer] = {}

    def visit(self, build: Builder, node: Node) -> Value | None:
        layer = layer_of(node, nn.Conv2d)
        if layer is None or "padding" in layer.options or (padder := node.args["input"].node) is None:
            return None
        padding = "same" if _pads_same(padder, layer) else _zero_padding(padder)
        if padding is None:
            return None
        if (layer, padding) not in self._padded:
            padded = Layer(PackedConv2d, layer.path, layer.args, layer.options | {"uneven": padding})
            for name, value in layer.weights.items():
                assert value.weight is not None
                padded.weights[name] = Value(value.dtype, value.dims, weight=replace(value.weight, owner=padded))
            self._padded[layer, padding] = padded
        return build.call(self._padded[layer, padding], next(iter(padder.args.values())))


def pad_inside_pool(build: Builder, node: Node) -> Value | None:
    """Zeros around values that are never negative change no maximum, so the pool's own padding serves."""
    if node.target is not F.max_pool2d or set(node.args) - {"input", "kernel_size", "stride"}:
        return None
    padder = node.args["input"].node
    pairs = _zero_padding(padder) if padder else None
    if pairs is None or not padder.args["input"].made_by(F.relu, F.relu6):
        return None
    kernel = per_axis(node.args["kernel_size"], 2)
    if any(before != after or 2 * before > width for (before, after), width in zip(pairs, kernel, strict=True)):
        return None
    return build.call(
        F.max_pool2d, **node.args | {"input": padder.args["input"], "padding": compact([before for before, _ in pairs])}
    )


def _pads_same(padder: Node, layer: Layer) -> bool:
    own = {"kernel": layer.args[2], "stride": 1, "dilation": 1} | layer.options
    names = ("kernel", "stride", "dilation")
    return padder.target is pad_same and all(padder.args.get(name, 1) == own[name] for name in names)


def _zero_padding(padder: Node) -> tuple[tuple[int, int], ...] | None:
    """The (before, after) of rows and of columns, if the node only adds zeros there."""
    if padder.target is not F.pad or set(padder.args) != {"input", "pad"}:
        return None
    amounts = padder.args["pad"]
    if not is_literal(amounts) or len(amounts) > 4 or min(amounts) < 0:
        return None
    left, right, top, bottom = (*amounts, 0, 0)[:4]
    return (top, bottom), (left, right)
