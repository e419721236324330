"""The only code that changes a graph once it is imported. It keeps every value's list of uses true."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from tensorferry.errors import catching_bugs
from tensorferry.ir import targets
from tensorferry.ir.builder import Builder, label
from tensorferry.ir.graph import Graph, Node, Origin, Target, Value, link, map_leaves, uses_in
from tensorferry.ir.inference import refresh_dims, resemble
from tensorferry.ir.target_table import traits_of

Rule = Callable[[Builder, Node], Value | list[Value] | None]
Ending = Callable[[Builder], list[Value]]
_T = TypeVar("_T")
# Moves on whenever a value loses a use, in any graph. While it stands still, no node has become unused.
_lost_uses = itertools.count()


def adopt(graph: Graph) -> None:
    """Take over from a front end, whose abandoned attempts may have left uses behind, and prune the graph."""
    nodes = list(graph.walk())
    graphs = [graph, *(body for node in nodes for body in node.bodies)]
    users: list[Node | Graph] = [*graphs, *nodes]
    uses = [pair for user in users for pair in uses_in(user)]
    defined = [*(value for each in graphs for value in each.inputs), *(v for node in nodes for v in node.outputs)]
    for value in (*defined, *(value for value, _ in uses)):
        value.uses.clear()
    for value, use in uses:
        value.uses.add(use)
    prune(graph)


def rewrite(graph: Graph, *rules: Rule, ending: Ending | None = None) -> None:
    """Visit each node in order. The first rule that returns values replaces it.

    `ending` gives the new outputs of the graph and of each body, once its nodes are visited.
    """
    rewriter, before = _Rewriter(rules, ending), next(_lost_uses)
    rewriter.run(graph, None)
    # Most passes change nothing, and one more walk of a large graph mostly waits for memory.
    if rewriter.met_dead_nodes or next(_lost_uses) > before + 1:
        prune(graph)


def prune(graph: Graph) -> None:
    """Drop the nodes that nothing needs."""
    for node in reversed(graph.nodes):
        if not node.removed and _is_unused(node):
            remove(node)
        for body in () if node.removed else node.bodies:
            prune(body)
    graph.nodes = [node for node in graph.nodes if not node.removed]


def remove(node: Node) -> None:
    """It leaves its graph at the next `prune`."""
    node.removed = True
    _unlink(node)
    for body in node.bodies:
        if body.block is node:
            _unlink(body)
            for inner in body.nodes:
                remove(inner)


def prepend(graph: Graph, nodes: Sequence[Node]) -> None:
    graph.nodes[:0] = nodes


def replace_uses(old: Value, new: Value) -> None:
    """The two must be equal. The users are simplified by the next `rewrite`."""
    for user in {use.user for use in old.uses}:
        if isinstance(user, Graph):
            user.outputs = [new if value is old else value for value in user.outputs]
        else:
            user.args = map_leaves(user.args, lambda item: new if item is old else item)
            user.is_stale = True
    next(_lost_uses)
    new.uses |= old.uses
    old.uses, old.replaced_by = set(), new


def set_call(node: Node, args: dict[str, Any], target: Target | None = None) -> None:
    """Change how a node gets its results."""
    _unlink(node)
    node.args = args
    if target is not None:
        node.target, node.traits = target, traits_of(target)
    link(node)


def set_outputs(graph: Graph, outputs: list[Value]) -> None:
    _unlink(graph)
    graph.outputs = outputs
    link(graph)


def keep_results(block: Node, kept: Sequence[bool]) -> None:
    """Drop some of a branch's results, or of a loop's variables."""

    def only_kept(items: list[_T]) -> list[_T]:
        return [item for item, keeps in zip(items, kept, strict=True) if keeps]

    is_loop = block.target is targets.loop
    block.outputs = only_kept(block.outputs)
    for body in block.bodies[is_loop:]:
        set_outputs(body, only_kept(body.outputs))
    if is_loop:
        set_call(block, {"initial": only_kept(block.args["initial"])})
        for body in block.bodies:
            body.inputs = only_kept(body.inputs)


class _Rewriter:
    def __init__(self, rules: Sequence[Rule], ending: Ending | None) -> None:
        self._rules, self._ending = rules, ending
        self.met_dead_nodes = False
        self._to_simplify: set[Node | Graph] = set()
        self._to_refresh: set[Node | Graph] = set()

    def run(self, graph: Graph, parent: Builder | None) -> None:
        build = Builder(graph, parent)
        pending, graph.nodes = graph.nodes, []
        for node in pending:
            self.met_dead_nodes = self.met_dead_nodes or _is_unused(node)
            if not node.removed:
                with catching_bugs(node):
                    self._visit(build, node)
        if self._ending is not None:
            build.origins = ()
            set_outputs(graph, self._ending(build))

    def _visit(self, build: Builder, node: Node) -> None:
        build.origins, build.turn = node.origins, node.turn
        first_new = len(build.graph.nodes)
        result = self._catch_up(build, node)
        for body in node.bodies:
            self.run(body, build)
        for rule in self._rules:
            if result is None:
                result = rule(build, node)
        created = build.graph.nodes[first_new:]
        if result is None:
            build.keep(node)
        else:
            _replace(node, [result] if isinstance(result, Value) else result, created)
        for new in reversed(created):
            _release(new)

    def _catch_up(self, build: Builder, node: Node) -> Value | list[Value] | None:
        """Draw the consequences of what has happened to the node's inputs."""
        is_stale, node.is_stale = node.is_stale, False
        if (is_stale or node in self._to_refresh) and refresh_dims(node):
            self._to_refresh.update(_users(node))
        if is_stale:
            # A simplification looks at most two nodes back.
            self._to_simplify.update([node], _users(node))
        return build.shortcut(node) if node in self._to_simplify and not node.bodies else None


def _users(node: Node) -> list[Node | Graph]:
    return [use.user for output in node.outputs for use in output.uses]


def _replace(node: Node, values: list[Value], created: list[Node]) -> None:
    for old, new in zip(node.outputs, values, strict=True):
        new.name = new.name or old.name
        label(resemble(new, old), old.sources)
        replace_uses(old, new)
    absorbed = _release(node, force=True)
    for new_node in created:
        new_node.origins = tuple(dict.fromkeys((*reversed(absorbed), *node.origins)))


def _release(node: Node, *, force: bool = False) -> list[Origin]:
    """Remove the node if unused, and whatever only it used. Return their origins, latest first."""
    origins: list[Origin] = []
    stack = [node]
    while stack:
        candidate = stack.pop()
        if candidate.removed or not ((force and candidate is node) or _is_unused(candidate)):
            continue
        remove(candidate)
        # A permute is glue from a neighbouring op, whose work is not absorbed.
        if candidate.target is not torch.permute:
            origins += reversed(candidate.origins)
        stack += [value.node for value in candidate.inputs() if value.node is not None]
    return origins


def _is_unused(node: Node) -> bool:
    for output in node.outputs:  # A generator would take a tenth of each pass.
        if output.uses:
            return False
    return not node.has_effect()


def _unlink(user: Node | Graph) -> None:
    for value, use in uses_in(user):
        value.uses.discard(use)
    next(_lost_uses)
