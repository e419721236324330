"""The body of `__init__`."""

from collections.abc import Sequence

import torch

from tensorferry.emit.code import Code, Group, Writer, call, keyword
from tensorferry.emit.expressions import Functions
from tensorferry.emit.literals import literal
from tensorferry.emit.members import Members
from tensorferry.emit.weights import is_packed, read_strings
from tensorferry.graph.ir import STRING, Layer, Port, Program, Value
from tensorferry.runtime.layers import freeze
from tensorferry.runtime.module import Input, string_array
from tensorferry.runtime.tables import LookupTable
from tensorferry.runtime.text_arrays import StoredStrings

_DEPTH = 2


def write_constructor(
    writer: Writer, program: Program, arguments: Sequence[str], members: Members, functions: Functions
) -> None:
    inputs = [_input(port, name, functions) for port, name in zip(program.inputs, arguments, strict=True)]
    outputs = literal([port.name for port in program.outputs])
    boundary = [keyword("inputs", Code(Group("[", inputs, "]"))), keyword("outputs", outputs)]
    writer.line(_DEPTH, call("super().__init__", boundary))
    for path, member in members.order:
        if member is None:
            writer.line(_DEPTH, f"self.{path} = nn.Module()")
        elif isinstance(member, Layer):
            _write_layer(writer, path, member, functions, trains=not program.optimized)
        else:
            _write_weight(writer, path, member, functions)


def _input(port: Port, argument: str, functions: Functions) -> Code:
    parts = [literal(port.name), Code("bytes") if port.dtype == STRING else literal(port.dtype), literal(port.shape)]
    parts += [keyword("argument", literal(argument))] * (argument != port.name)
    return call(functions.name(Input), parts + [keyword(name, literal(True)) for name in port.containers])


def _write_layer(writer: Writer, path: str, layer: Layer, functions: Functions, *, trains: bool) -> None:
    arguments = [*map(literal, layer.args), *(keyword(name, literal(item)) for name, item in layer.options.items())]
    writer.line(_DEPTH, f"self.{path} = ", call(functions.name(layer.kind), arguments))
    if layer.kind is LookupTable:
        return  # its entries are buffers already
    fixed = [name for name, value in layer.weights.items() if value.weight and not value.weight.trainable]
    if trains and (fixed := [name for name in fixed if not name.startswith("running_")]):
        writer.line(_DEPTH, call(functions.name(freeze), [Code(f"self.{path}"), literal(fixed)]))
    for adjustment in layer.adjustments:
        writer.line(_DEPTH, call(functions.name(adjustment), [Code(f"self.{path}")]))


def _write_weight(writer: Writer, path: str, value: Value, functions: Functions) -> None:
    assert value.weight is not None and value.sizes is not None
    if is_packed(value):
        writer.line(_DEPTH, f"self.{path} = ", call(functions.name(StoredStrings), [*map(literal, value.sizes)]))
        return
    if not isinstance(value.dtype, torch.dtype):
        items = literal(read_strings(value).ravel().tolist())
        writer.line(_DEPTH, f"self.{path} = ", call(functions.name(string_array), [items, literal(value.sizes)]))
        return
    # Complex numbers are stored as pairs of reals, which safetensors can hold and `.double()` widens.
    sizes, dtype = ((*value.sizes, 2), value.dtype.to_real()) if value.dtype.is_complex else (value.sizes, value.dtype)
    arguments = [literal(size) for size in sizes or [()]] + [keyword("dtype", literal(dtype))] * (
        dtype != torch.float32
    )
    zeros = call("torch.zeros", arguments)
    if value.weight.trainable:
        writer.line(_DEPTH, f"self.{path} = ", call("nn.Parameter", [zeros]))
    else:
        owner, _, name = f"self.{path}".rpartition(".")
        writer.line(_DEPTH, call(f"{owner}.register_buffer", [literal(name), zeros]))
