"""A block's body as rows in a standard order, so that two bodies can be compared."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from tensorferry.ir.graph import Graph, Layer, Node, Value, layers_of
from tensorferry.passes.structure.flow import is_size, reads_of
from tensorferry.passes.structure.groups import depth_first
from tensorferry.passes.structure.kinds import commutes, is_depthwise, is_tensor
from tensorferry.passes.structure.modules import Container, Instance, Part, parts_used_by
from tensorferry.passes.structure.settings import Slot, call_settings, key_of, part_settings, runs_of, slots_in
from tensorferry.runtime.fast.fast_layers import mean_of_pixels

# Blocks whose results differ in rank or layout are not the same block.
_NEVER_OPTIONAL = (torch.permute, torch.mean, torch.reshape, torch.flatten, mean_of_pixels)


@dataclass(eq=False)
class Row:
    """A node, or the body's inputs or outputs. `token` is what it does, without sizes, names or operands."""

    node: Node | None
    token: Hashable
    operands: list[Value]
    results: list[Value]
    may_be_optional: bool = False
    flavour: Hashable = None  # tells apart rows that could be matched, but should not if there is a choice


def rows_of(block: Instance, *, is_model: bool) -> list[Row]:
    """The model itself shares its class with none, and keeps its order."""
    body = block.body
    known: dict[Node, list[Value]] = {}
    if is_model:
        return [
            Row(None, block, [], body.inputs),
            *(Row(n, None, [], n.outputs) for n in body.nodes),
            Row(None, None, body.outputs, []),
        ]
    _put_in_order(body, known)
    owners = [v.weight.owner for node in body.walk() for v in node.inputs() if v.weight and v.weight.owner]
    uses: Counter[Part] = Counter([*(part for node in body.walk() for part in parts_used_by(node)), *owners])
    reused = {part: number for number, part in enumerate(part for part, count in uses.items() if count > 1)}
    own = {layer for node in body.walk() for layer in layers_of(node)}
    numbers: dict[Value, int] = {}  # of a node's operands, and of the values in its bodies

    def describe(item: Any) -> Hashable:
        if isinstance(item, Slot):
            return Slot
        if isinstance(item, Value) and item.weight is None:
            return numbers.setdefault(item, len(numbers))
        if isinstance(item, Value) and item.weight and (owner := item.weight.owner):
            name = next(name for name, value in owner.weights.items() if value is item)
            return (reused.get(owner), name) if owner in own else item
        return _part_token(item), reused.get(item)

    def token(node: Node) -> Hashable:
        target = describe(node.target) if isinstance(node.target, Layer | Instance | Container) else node.target
        settings = key_of(call_settings(node), describe)
        bodies = [(*map(describe, b.inputs), *map(token, b.nodes), *map(describe, b.outputs)) for b in node.bodies]
        return target, settings, *bodies, tuple(map(describe, node.outputs)), node.unpack

    rows = [Row(None, tuple(map(_type_token, body.inputs)), [], body.inputs)]
    for node in body.nodes:
        numbers.clear()
        operands = operands_of(node, known)
        may_be_optional = _may_be_optional(node, operands) and node.target not in reused
        rows.append(Row(node, token(node), operands, node.outputs, may_be_optional, _flavour(node)))
    return [*rows, Row(None, len(body.outputs), list(body.outputs), [])]


def operands_of(node: Node, known: dict[Node, list[Value]]) -> list[Value]:
    return [value for value in reads_of(node, known) if value.weight is None]


def nodes_within(node: Node) -> list[Node]:
    return list(Graph(nodes=[node]).walk())


def _may_be_optional(node: Node, operands: list[Value]) -> bool:
    """Whether a block could hand on the node's first input in place of its result."""
    if node.bodies or node.unpack or node.traits.keeps_order or len(node.outputs) != 1 or operands != node.inputs():
        return False
    is_member = isinstance(node.target, Layer | Instance)
    fits = len(operands) == 1 if is_member else bool(operands) and not parts_used_by(node)
    return fits and node.target not in _NEVER_OPTIONAL and is_tensor(node.output) and is_tensor(operands[0])


def wiring_key(rows: list[Row]) -> Hashable:
    places = {value: (number, k) for number, row in enumerate(rows) for k, value in enumerate(row.results)}
    return tuple((row.token, *(places.get(value) for value in row.operands)) for row in rows)


def literals_key(rows: list[Row]) -> Hashable:
    """What tells apart the blocks of one wiring."""

    def literals(settings: Any) -> str:
        return repr([slot.value for slot in slots_in(settings)])

    def of_part(part: Part) -> Hashable:
        if isinstance(part, Container):
            return tuple(block.spelling for block in part.blocks)
        return part.spelling if isinstance(part, Instance) else literals(part_settings(part))

    nodes = (node for row in rows if row.node for node in nodes_within(row.node))
    return tuple((literals(call_settings(node)), *map(of_part, parts_used_by(node))) for node in nodes)


def _put_in_order(body: Graph, known: dict[Node, list[Value]]) -> None:
    """Depth first from the outputs. A sum or a product has its longer path first."""
    depths: dict[Node | None, int] = {None: 0}
    before: dict[Node, list[Node]] = {}
    effects: list[Node] = []
    for node in body.nodes:
        if commutes(node) and depths[node.args["a"].node] < depths[node.args["b"].node]:
            node.args = {"a": node.args["b"], "b": node.args["a"]}
        operands = [value.node for value in reads_of(node, known) if value.node]
        depths[node] = 1 + max((depths[operand] for operand in operands), default=0)
        # Sizes come first, so that they are read before their tensor's variable is used again.
        before[node] = sorted(operands, key=lambda operand: not is_size(operand))
        if node.keeps_order():
            before[node] = effects[-1:] + before[node]
            effects.append(node)
    body.nodes = depth_first([*effects, *(value.node for value in body.outputs if value.node)], before.__getitem__)


def _type_token(value: Value) -> Hashable:
    return is_tensor(value) or value.dtype


def _part_token(part: Part) -> Hashable:
    if isinstance(part, Instance):
        return part.definition
    if isinstance(part, Container):
        return part.takes_context, *(block.definition for block, _ in runs_of(part))
    if isinstance(part, Value):
        return (part.dtype, part.rank, part.weight and part.weight.is_parameter) if is_tensor(part) else part
    constants = [name for name, value in part.weights.items() if value.weight and not value.weight.is_parameter]
    return part.kind, key_of(part_settings(part), type), tuple(constants), tuple(part.adjustments)


def _flavour(node: Node) -> Hashable:
    if isinstance(node.target, Instance):
        return node.target.kind[:1]
    return is_depthwise(node)
