"""One class of `model.py`: a block's, or the model's own."""

from functools import partial

import torch

from tensorferry.emit.code import Code, Writer, call, collection, keyword
from tensorferry.emit.constructor import Constructor
from tensorferry.emit.expressions import Functions
from tensorferry.emit.forward import Forward
from tensorferry.emit.headers import write_header, write_model_header
from tensorferry.emit.identifiers import identifier
from tensorferry.emit.literals import literal
from tensorferry.emit.members import Attributes
from tensorferry.emit.methods import with_methods
from tensorferry.emit.training import write_training_methods
from tensorferry.emit.variables import SCRATCH_NAMES, argument_names
from tensorferry.emit.weights import stored_weights
from tensorferry.ir.graph import Graph, ModelAttribute, Port, Program, Value, layers_of, map_leaves
from tensorferry.passes.structure.modules import Method
from tensorferry.runtime.common.fixed_batch import fixed_batch
from tensorferry.runtime.common.module import Block, ConvertedModule
from tensorferry.runtime.fast.edits import BLANK_DIGEST
from tensorferry.runtime.fast.fast_layers import OptimizedModule
from tensorferry.runtime.fast.replay import replayed
from tensorferry.runtime.tflite.stateful_layers import Remembering

_LONGEST_FORWARD = 20  # lines after the first


def write_class(writer: Writer, attributes: Attributes, functions: Functions, program: Program) -> None:
    body, is_model = attributes.definition.body, attributes.definition.is_model
    methods = _Methods(attributes, functions, program if is_model else None)
    constructor = Constructor(writer, attributes, functions, program)
    if is_model:
        if program.optimized and _is_repeatable(program.graph):
            writer.line(0, "@", call(functions.name(replayed), [literal(BLANK_DIGEST)]))
        writer.line(0, f"class Model({functions.name(OptimizedModule if program.optimized else ConvertedModule)}):")
        constructor.write_for_model(methods.arguments)
    else:
        writer.line(0, f"class {attributes.class_name}({functions.name(Block) if _is_placed(body) else 'nn.Module'}):")
        constructor.write_for_block()
    writer.extend(methods.writer)
    if is_model:
        write_training_methods(writer, program, stored_weights(attributes.members), functions)


class _Methods:
    """`forward`, and the methods that it calls. `program` is None for a block."""

    def __init__(self, attributes: Attributes, functions: Functions, program: Program | None) -> None:
        self._attributes, self._functions, self._program = attributes, functions, program
        self._variables: dict[Value, str] = {}
        graph = attributes.definition.body
        while True:
            self.writer = Writer()
            forward = self._write_forward(graph)
            start = next(number for number, line in enumerate(self.writer.lines, 1) if line.startswith("    def "))
            room = _LONGEST_FORWARD + start - len(self.writer.lines) + sum(each.lines for each in forward.statements)
            if len(self.writer.lines) - start <= _LONGEST_FORWARD:
                break
            values = (*graph.inputs, *(value for node in graph.nodes for value in node.outputs))
            self._variables |= {value: name for value in values if (name := forward.name_of(value))}
            if (shorter := with_methods(graph, forward.statements, room, attributes)) is None:
                break
            graph = shorter
        self.arguments = forward.arguments
        forward.write_deep_blocks(self.writer, 2)
        self._write_called(graph)

    def _write_forward(self, graph: Graph) -> Forward:
        writer, program = self.writer, self._program
        if program is None:
            return self._write_method("forward", graph, argument_names(self._attributes.definition.body))
        # A name that works as an argument stays one, whatever the other names turn into.
        exact = {port.name for port in program.inputs}
        names = [identifier(port.name.removesuffix(":0"), "input") for port in program.inputs]
        names = [
            f"{n}_1" if n != port.name and n in exact else n for n, port in zip(names, program.inputs, strict=True)
        ]
        taken = _by_name(program.outputs, [Code()] * len(program.outputs)).width
        forward = Forward(graph, names, self._attributes, self._functions, taken)
        writer.line()
        if (fixed := program.fixed_batch) is not None:
            arguments = [literal(fixed.size), keyword("node", literal(fixed.node))]
            writer.line(1, "@", call(self._functions.name(fixed_batch), arguments))
        write_model_header(writer, forward.arguments, program.inputs, program.outputs)
        forward.write(writer, 2, partial(_by_name, program.outputs))
        return forward

    def _write_method(self, name: str, graph: Graph, names: list[str]) -> Forward:
        forward = Forward(graph, names, self._attributes, self._functions)
        write_header(self.writer, name, dict(zip(forward.arguments, graph.inputs, strict=True)), graph.outputs)
        forward.write(self.writer, 2)
        return forward

    def _write_called(self, graph: Graph) -> None:
        for method in (node.target for node in graph.nodes if isinstance(node.target, Method)):
            names = [self._variables.get(value, "x") for value in method.body.inputs]
            scratch = iter(SCRATCH_NAMES)
            names = [next(scratch, name) if name in SCRATCH_NAMES else name for name in names]
            self._write_method(method.name, method.body, names).write_deep_blocks(self.writer, 2)
            self._write_called(method.body)


def _by_name(ports: list[Port], results: list[Code]) -> Code:
    entries = [Code(literal(port.name), ": ", code) for port, code in zip(ports, results, strict=True)]
    return collection("{", entries, "}")


def _is_repeatable(graph: Graph) -> bool:
    """Whether a call does nothing but make its results."""
    layers = [layer for node in graph.walk() for layer in layers_of(node)]
    has_state = any(Remembering in getattr(each.kind, "__mro__", ()) or each.options.get("stateful") for each in layers)
    return not (has_state or any(node.keeps_order() for node in graph.nodes))


def _is_placed(body: Graph) -> bool:
    """Whether it reads the module's device or dtype."""
    leaves: list[object] = []
    map_leaves([node.args for node in body.walk()], leaves.append)
    return any(leaf is torch.float32 or isinstance(leaf, ModelAttribute) for leaf in leaves)
