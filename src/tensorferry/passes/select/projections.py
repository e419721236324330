"""Make an attention's query, key and value with one matrix product, where they come from one tensor."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tensorferry.ir.builder import Builder
from tensorferry.ir.graph import Graph, Layer, Node, Value, Weight, layers_of
from tensorferry.ir.rewrite import rewrite
from tensorferry.passes.select.folding import layer_of, read_weight
from tensorferry.passes.structure.scopes import common_start
from tensorferry.runtime.common.attention import scaled_dot_product_attention


class _Siblings(NamedTuple):
    calls: dict[str, Node]  # by role
    results: dict[Node, Value]


def join_projections(graph: Graph) -> None:
    rewrite(graph, _ProjectionJoiner(graph).visit)


class _ProjectionJoiner:
    def __init__(self, graph: Graph) -> None:
        self._siblings: dict[Node, _Siblings] = {}
        self._joined: dict[tuple[Layer, ...], Layer] = {}
        for each in (graph, *(body for node in graph.walk() for body in node.bodies)):
            local = set(each.nodes)
            for attention in (node for node in each.nodes if node.target is scaled_dot_product_attention):
                self._find_siblings(attention, local)

    def _find_siblings(self, attention: Node, local: set[Node]) -> None:
        groups: dict[Value, dict[str, Node]] = {}
        for role in ("query", "key", "value"):
            call = _projection_before(attention.args[role])
            if call and call in local and call not in self._siblings:
                groups.setdefault(call.args["input"], {})[role] = call
        for calls in groups.values():
            if len(set(calls.values())) == len(calls) > 1:
                siblings, origins = _Siblings(calls, {}), [each for call in calls.values() for each in call.origins]
                for call in calls.values():
                    # The first that is replaced passes its origins on to the joined call.
                    call.origins = (*(origin for origin in origins if origin not in call.origins), *call.origins)
                    self._siblings[call] = siblings

    def visit(self, build: Builder, node: Node) -> Value | None:
        if node not in self._siblings:
            return None
        calls, results = self._siblings[node]
        if not results:
            layers = tuple(layers_of(call)[0] for call in calls.values())
            if layers not in self._joined:
                self._joined[layers] = _join(layers, "_".join(calls))
            whole, widths = build.call(self._joined[layers], node.args["input"]), [layer.args[1] for layer in layers]
            cut, sizes = (torch.chunk, len(widths)) if len(set(widths)) == 1 else (torch.split, tuple(widths))
            parts = build.call_many(len(widths), cut, whole, sizes, -1)
            for (role, call), part in zip(calls.items(), parts, strict=True):
                results[call], part.name = part, role
        return results[node]


def _projection_before(value: Value) -> Node | None:
    """The linear layer whose result only changes shape or scale on its way here. No output may be a part of another."""
    while (node := value.node) and not node.bodies and not any(isinstance(use.user, Graph) for use in value.uses):
        if layer := layer_of(node, nn.Linear):
            return node if layer.weights["weight"].dtype == torch.float32 else None
        operands = [each for each in node.inputs() if each.is_float and each.weight is None]
        if len(operands) != 1 or layers_of(node):
            break
        (value,) = operands
    return None


def _join(layers: tuple[Layer, ...], name: str) -> Layer:
    inputs, outputs = layers[0].args[0], sum(layer.args[1] for layer in layers)
    has_bias = any("bias" in layer.weights for layer in layers)
    path = (*common_start(layer.path[:-1] for layer in layers), name)
    joined = Layer(nn.Linear, path, (inputs, outputs), {} if has_bias else {"bias": False})
    for key, sizes in {"weight": (outputs, inputs), "bias": (outputs,)}.items():
        if key == "weight" or has_bias:
            weight = Weight("", (), partial(_stacked, layers, key), trainable=False, owner=joined)
            joined.weights[key] = Value(torch.float32, sizes, weight=weight)
    return joined


def _stacked(layers: tuple[Layer, ...], key: str) -> Tensor:
    parts = [read_weight(layer, key) if key in layer.weights else torch.zeros(layer.args[1]) for layer in layers]
    return torch.cat([part.float() for part in parts])
