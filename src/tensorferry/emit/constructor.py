"""The `__init__` of the model and of its blocks."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from tensorferry.emit.code import INDENT, LINE_LENGTH, Code, Group, Writer, call, collection, conditional, keyword
from tensorferry.emit.expressions import Functions
from tensorferry.emit.headers import literal_type, write_def
from tensorferry.emit.identifiers import Namespace
from tensorferry.emit.literals import literal
from tensorferry.emit.members import Attributes, Members, attribute_path
from tensorferry.emit.weights import is_packed, read_strings, stored_weights
from tensorferry.ir.graph import STRING, Layer, Port, Program, Value
from tensorferry.ir.signatures import REQUIRED
from tensorferry.passes.structure.modules import Container, Formula, Member, Parameter, Part
from tensorferry.passes.structure.settings import SIZE_ROLES, constructor_of
from tensorferry.runtime.common.batch_norms import keep_neutral, mend_batch_statistics
from tensorferry.runtime.common.devices import mend_recurrent_gradients
from tensorferry.runtime.common.layers import as_buffers
from tensorferry.runtime.common.module import Input, string_array
from tensorferry.runtime.common.text_arrays import StoredStrings
from tensorferry.runtime.cpu.gru_steps import speed_up_grus
from tensorferry.runtime.tensorflow.tables import LookupTable

_DEPTH = 2
_MOST_SPELT_OUT = 2  # equal blocks in a row


class Constructor:
    def __init__(self, writer: Writer, attributes: Attributes, functions: Functions, program: Program) -> None:
        self._writer, self._attributes, self._functions, self._program = writer, attributes, functions, program

    def write_for_block(self) -> None:
        parameters = []
        for parameter, name in self._attributes.parameters.items():
            default = Code() if parameter.default is REQUIRED else Code(" = ", literal(parameter.default))
            parameters.append(Code(f"{name}: {literal_type(parameter.values)}", default))
        write_def(self._writer, "__init__", parameters, "None")
        self._writer.line(_DEPTH, "super().__init__()")
        for parameter, name in self._attributes.stored.items():
            self._writer.line(_DEPTH, f"self.{name} = {self._attributes.parameters[parameter]}")
        self._write_members()

    def write_for_model(self, arguments: Sequence[str]) -> None:
        writer, program, functions, members = self._writer, self._program, self._functions, self._attributes.members
        inputs = [_input(port, name, functions) for port, name in zip(program.inputs, arguments, strict=True)]
        outputs = literal([port.name for port in program.outputs])
        write_def(writer, "__init__", [], "None")
        boundary = [keyword("inputs", collection("[", inputs, "]")), keyword("outputs", outputs)]
        writer.line(_DEPTH, call("super().__init__", boundary))
        self._write_members()
        for name, part in () if program.optimized else members.parts_of(self._attributes.definition.instances[0]):
            for path in _frozen_paths(part, name, members):
                writer.line(_DEPTH, call(f"{attribute_path(path)}.requires_grad_", [literal(False)]))
        if exact := [key for key, _, weight in stored_weights(members) if weight.is_exact]:
            writer.line(_DEPTH, "self.exact_buffers = ", literal(exact))
        if any(_is_batch_norm(part) for _, part in members.stored):
            writer.line(_DEPTH, call(functions.name(mend_batch_statistics), [Code("self")]))
        kinds = set() if program.optimized else {getattr(part, "kind", None) for _, part in members.stored}
        if kinds & {nn.RNN, nn.GRU, nn.LSTM}:
            writer.line(_DEPTH, call(functions.name(mend_recurrent_gradients), [Code("self")]))
        if nn.GRU in kinds:
            writer.line(_DEPTH, call(functions.name(speed_up_grus), [Code("self")]))
        if program.training_refusal and not program.optimized:
            writer.line(_DEPTH, "self.training_refusal = ", literal(program.training_refusal))

    def _write_members(self) -> None:
        for member, name in self._attributes.names.items():
            own = Code(f"self.{name}")
            if isinstance(member.part, Value):
                self._write_weight(own, name, member.part, member.settings["sizes"])
                continue
            depth, built = _DEPTH, self._built(member)
            changes = list(self._changes(own, member.part)) if isinstance(member.part, Layer) else []
            if member.flag is not None:
                flag, nothing = self._of(Formula(member.flag)), Code("nn.Identity()")
                either = conditional(built, flag, nothing)
                if not changes and len(INDENT * depth) + own.width + len(" = ") + either.width <= LINE_LENGTH:
                    built = either
                else:
                    self._writer.assignment(depth, own, nothing)
                    self._writer.line(depth, "if ", flag, ":")
                    depth += 1
            self._writer.assignment(depth, own, built)
            for change in changes:
                self._writer.line(depth, change)

    def _of(self, item: Any) -> Code:
        return literal(
            item,
            lambda part: (
                self._attributes.formula(part)
                if isinstance(part, Formula)
                else part
                if isinstance(part, Code)
                else None
            ),
        )

    def _built(self, member: Member) -> Code:
        part, settings = member.part, member.settings
        if isinstance(part, Layer):
            defaults = constructor_of(part.kind)[1]
            options = {
                k: item for k, item in settings["options"].items() if repr(item) != repr(defaults.get(k, REQUIRED))
            }
            arguments = [*map(self._of, settings["args"]), *(keyword(k, self._of(item)) for k, item in options.items())]
            return call(self._functions.name(part.kind), arguments)
        if not isinstance(part, Container):
            return self._block(settings)
        return self._container(part, settings["runs"])

    def _container(self, container: Container, runs: list[dict[str, Any]]) -> Code:
        loops = [(run, "_", [run["count"]]) for run in runs]
        if (sizes := _growing(runs)) is not None:
            name = Namespace(self._attributes.parameters.values()).take("size")
            first = runs[0] | {"arguments": [Code(name), *runs[0]["arguments"][1:]], "count": len(runs)}
            loops = [(first, name, [sizes.start, sizes.stop, sizes.step])]
        items = []
        for run, name, bounds in loops:
            block, count = self._block(run), run["count"]
            generator = Group(
                "(", [block, Code(f"for {name} in ", call("range", [*map(self._of, bounds)]).text())], ")", " "
            )
            is_short = count == 1 or (count == _MOST_SPELT_OUT and len(runs) == 1)
            items += [block] * count if is_short else [Code("*", generator)]
        if not container.takes_context:
            return call("nn.Sequential", items)
        return (
            Code("nn.ModuleList", generator)
            if len(items) == 1
            else call("nn.ModuleList", [collection("[", items, "]")])
        )

    def _block(self, settings: dict[str, Any]) -> Code:
        inner = self._attributes.members.classes[settings["class"]]
        arguments = [
            self._of(item) if _goes_by_position(parameter) else keyword(name, self._of(item))
            for (parameter, name), item in zip(inner.parameters.items(), settings["arguments"], strict=True)
            if repr(item) != repr(parameter.default)
        ]
        return call(inner.class_name, arguments)

    def _changes(self, own: Code, layer: Layer) -> Iterator[Code]:
        """What is done to a layer once it is built."""
        if layer.kind is LookupTable or getattr(layer.kind, "holds_buffers", False):
            return  # its tensors are buffers already
        weights = {name: v.weight for name, v in layer.weights.items() if v.weight and not name.startswith("running_")}
        constants = [name for name, weight in weights.items() if not weight.is_parameter]
        if constants and not self._program.optimized:
            is_neutral = _is_batch_norm(layer) and len(constants) == 1
            change, names = (keep_neutral, constants[0]) if is_neutral else (as_buffers, constants)
            yield call(self._functions.name(change), [own, literal(names)])
        for adjustment in layer.adjustments:
            yield call(self._functions.name(adjustment), [own])

    def _write_weight(self, own: Code, name: str, value: Value, sizes: list[Any]) -> None:
        assert value.weight is not None
        writer, functions = self._writer, self._functions
        if is_packed(value):
            writer.assignment(_DEPTH, own, call(functions.name(StoredStrings), [*map(literal, sizes)]))
            return
        if not isinstance(value.dtype, torch.dtype):
            items = literal(read_strings(value).ravel().tolist())
            writer.assignment(_DEPTH, own, call(functions.name(string_array), [items, literal(value.sizes)]))
            return
        # Complex numbers are stored as pairs of reals, which safetensors can hold and `.double()` widens.
        sizes, dtype = ([*sizes, 2], value.dtype.to_real()) if value.dtype.is_complex else (sizes, value.dtype)
        options = [keyword("dtype", literal(dtype))] * (dtype != torch.float32)
        zeros = call("torch.zeros", [*map(self._of, sizes or [()]), *options])
        if value.weight.is_parameter:
            writer.assignment(_DEPTH, own, call("nn.Parameter", [zeros]))
        else:
            writer.line(_DEPTH, call("self.register_buffer", [literal(name), zeros]))


def _input(port: Port, argument: str, functions: Functions) -> Code:
    parts = [literal(port.name), Code("bytes") if port.dtype == STRING else literal(port.dtype), literal(port.shape)]
    parts += [keyword("argument", literal(argument))] * (argument != port.name)
    if port.quantization and port.dtype == torch.float32:
        parts.append(keyword("quantization", literal(port.quantization)))
    flags = [*port.containers, *["exact"] * port.is_exact]
    return call(functions.name(Input), parts + [keyword(name, literal(True)) for name in flags])


def _goes_by_position(parameter: Parameter) -> bool:
    return parameter.role in SIZE_ROLES and parameter.default is REQUIRED


def _growing(runs: list[dict[str, Any]]) -> range | None:
    """The first sizes of the blocks, if these grow by equal steps and nothing else changes."""
    sizes = [run["arguments"][0] for run in runs if run["arguments"] and type(run["arguments"][0]) is int]
    others = {repr((run["count"], id(run["class"]), run["arguments"][1:])) for run in runs}
    if len(sizes) < max(len(runs), 4) or len(others) > 1 or runs[0]["count"] != 1 or sizes[1] <= sizes[0]:
        return None
    steps = range(sizes[0], sizes[-1] + sizes[1] - sizes[0], sizes[1] - sizes[0])
    return steps if list(steps) == sizes else None


def _is_batch_norm(part: Part) -> bool:
    return isinstance(part, Layer) and "running_mean" in part.weights


def _frozen_paths(part: Part, path: str, members: Members) -> list[str]:
    """Those of the largest parts in which nothing trains. A class is the same whether its instances train or not."""
    if (trains := set(_trainability(part, members))) != {False, True}:
        return [path] * (False in trains)
    return [
        found for name, inner in members.parts_of(part) for found in _frozen_paths(inner, f"{path}.{name}", members)
    ]


def _trainability(part: Part, members: Members) -> Iterator[bool]:
    if isinstance(part, Value) and part.weight and part.weight.is_parameter:
        yield bool(part.weight.trainable)
    for name, inner in members.parts_of(part):
        yield from () if name.startswith("running_") and isinstance(part, Layer) else _trainability(inner, members)
