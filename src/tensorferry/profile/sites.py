"""The calls in a `forward`, edited or not, each with the original nodes that it stands for."""

import ast
from collections.abc import Iterator, Mapping

from torch import nn

from tensorferry.verify.alignment import Site
from tensorferry.verify.port import Port
from tensorferry.verify.steps import Step, find_steps
from tensorferry.verify.syntax import Forward, Operation, parse_forward

# The others have the same name in `ast` and in torch.
_OPERATORS = {ast.Mult: "mul", ast.MatMult: "matmul", ast.USub: "neg", ast.NotEq: "ne", ast.LtE: "le", ast.GtE: "ge"}


def timed_steps(port: Port) -> tuple[list[Step], Forward]:
    """A step for each call. The user's own calls get steps without nodes, or their time would go to a neighbour."""
    steps, forward = find_steps(port)
    calls = [step for step in steps if step.kind == "call"]
    written = {ast.unparse(each.node): each for each in parse_forward("\n".join(port.manifest["written"])).operations}
    taken = {step.site.operation for step in calls if step.site}
    known: dict[Operation, Step] = {}
    for step in calls:
        if step.site and not step.site.is_dropped:
            function = written[step.written].function
            for operation in _with_inner(step.site.operation, taken):
                if operation.function == function:
                    known[operation] = step
                    break
    # What is no step in the written text, such as `float("inf")`, is part of the call around it.
    parts = written.keys() - {step.written for step in calls}
    timed = [each for each in forward.operations if each in known or ast.unparse(each.node) not in parts]
    return [_timed(each, known.get(each)) for each in timed], forward


def _timed(operation: Operation, written: Step | None) -> Step:
    nodes, module = (written.nodes, written.module) if written else ([], None)
    return Step("call", nodes, [], operation.node.lineno, module=module, site=Site(operation))


def _with_inner(operation: Operation, taken: set[Operation]) -> Iterator[Operation]:
    """`verify` extends a step over code that is added after it, so the step's own call may lie further in."""
    yield operation
    for operand in operation.operands:
        if operand not in taken:
            taken.add(operand)
            yield from _with_inner(operand, taken)


def runs_as(step: Step, modules: Mapping[str, nn.Module]) -> str:
    """What the step calls: `Conv2d` for a submodule, `relu` for a function or method, `add` for an operator.

    `modules` has the submodules as `forward` spells them, from `self`.
    """
    assert step.site is not None
    match step.site.operation.node:
        case ast.Call(func=ast.Attribute() as function):
            path = ast.unparse(function)
            return type(modules[path]).__name__ if path in modules else function.attr
        case ast.Call(func=ast.Name(id=name)):
            return name
        case ast.BinOp(op=symbol) | ast.UnaryOp(op=symbol) | ast.Compare(ops=[symbol, *_]):
            return _OPERATORS.get(type(symbol), type(symbol).__name__.lower())
        case ast.Subscript(value=ast.Attribute(attr="shape")):
            return "shape"
        case ast.Subscript():
            return "index"
    return "call"
