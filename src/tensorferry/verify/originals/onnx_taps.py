"""Make an ONNX model give out its intermediate tensors.

One in the main graph just becomes an output. One in a branch or loop is written to a log, which each graph around it
hands outwards. A log is two vectors: the values of all its entries, and each entry's rank and sizes. So it works at any
opset, and for shapes that change from one iteration to the next.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper, shape_inference

from tensorferry.formats.onnx_tensors import element_code
from tensorferry.frontends.onnx.definitions import opsets_of
from tensorferry.frontends.onnx.structure import domain_of

# What ONNX Runtime's Python interface takes and gives.
EXCHANGED_TYPES = (
    *("float16", "float32", "float64", "bool", "string"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)
_FIRST_PLAIN_SCAN = 9  # Before this opset, Scan has a batch axis.


class _Vector(NamedTuple):
    name: str
    element: int


_Logs = dict[str, list[_Vector]]  # by tensor: its values and its shapes


def add_taps(model: ModelProto, tensors: list[str]) -> dict[str, list[str]]:
    """Edit the model in place. Return the two outputs that hold the log of each tensor in a subgraph."""
    graph = model.graph
    direct = {name for node in graph.node for name in node.output} - {output.name for output in graph.output}
    logs = _Tapper(model, tensors).logs_of_blocks(graph) if len(list(_graphs(graph))) > 1 else {}
    outputs = {tensor: [vector.name for vector in log] for tensor, log in logs.items()}
    for name in (*filter(direct.__contains__, tensors), *(name for pair in outputs.values() for name in pair)):
        graph.output.add(name=name)
    return outputs


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for body in _bodies(node):
            yield from _graphs(body)


def _bodies(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]


class _Tapper:
    def __init__(self, model: ModelProto, tensors: list[str]) -> None:
        self._main, self._numbers = model.graph, count()
        self._blocks = ["If", "Loop"] + ["Scan"] * (opsets_of(model).get("", 0) >= _FIRST_PLAIN_SCAN)
        inferred = list(_graphs(shape_inference.infer_shapes(model).graph))
        types = {x.name: x.type.tensor_type.elem_type for g in inferred for x in (*g.value_info, *g.output)}
        # Two subgraphs may use the same name, and then nothing says which is meant.
        makers = Counter(name for graph in inferred for node in graph.node for name in node.output)
        exchanged = set(map(element_code, EXCHANGED_TYPES))
        self._elements = {name: types[name] for name in tensors if makers[name] == 1 and types.get(name) in exchanged}
        self._flat = self._constant(np.array([-1], np.int64))

    def logs_of_blocks(self, graph: GraphProto) -> _Logs:
        logs: _Logs = {}
        for node in list(graph.node):
            if not domain_of(node.domain) and node.op_type in self._blocks:
                hand_out = {"If": self._out_of_branch, "Loop": self._out_of_loop, "Scan": self._out_of_scan}
                logs |= hand_out[node.op_type](graph, node)
        return logs

    def _logs_of_body(self, body: GraphProto) -> _Logs:
        own = [name for node in body.node for name in node.output if name in self._elements]
        logs = self.logs_of_blocks(body)
        for name in own:
            sizes = self._add(body, "Shape", name)
            shapes = self._add(body, "Concat", self._add(body, "Shape", sizes), sizes, axis=0)
            values = self._add(body, "Reshape", name, self._flat)
            logs[name] = [_Vector(values, self._elements[name]), _Vector(shapes, TensorProto.INT64)]
        return logs

    def _out_of_branch(self, graph: GraphProto, node: NodeProto) -> _Logs:
        logs: _Logs = {}
        arms = _bodies(node)
        for taken, other in (arms, arms[::-1]):
            for tensor, log in self._logs_of_body(taken).items():
                for vector in log:
                    _declare(taken.output, vector)
                    _declare(other.output, vector._replace(name=self._add(other, "Identity", self._empty(vector))))
                    node.output.append(self._name())
                    logs.setdefault(tensor, []).append(vector._replace(name=node.output[-1]))
        return logs

    def _out_of_loop(self, graph: GraphProto, node: NodeProto) -> _Logs:
        """Each vector is one more variable of the loop, to which an iteration appends."""
        logs: _Logs = {}
        (body,) = _bodies(node)
        for tensor, log in self._logs_of_body(body).items():
            for vector in log:
                place, before, after = len(body.input) - 2, self._name(), self._name()
                _declare(body.input, vector._replace(name=before))
                joined = self._add(body, "Concat", before, vector.name, axis=0)
                body.output.insert(place + 1, helper.make_tensor_value_info(joined, vector.element, [None]))
                node.input.extend([""] * (place + 2 - len(node.input)) + [self._empty(vector)])
                node.output.insert(place, after)
                logs.setdefault(tensor, []).append(vector._replace(name=after))
        return logs

    def _out_of_scan(self, graph: GraphProto, node: NodeProto) -> _Logs:
        """A scan's variables cannot grow, so the vectors of its iterations are stacked."""
        logs: _Logs = {}
        (body,) = _bodies(node)
        for tensor, log in self._logs_of_body(body).items():
            for vector in log:
                _declare(body.output, vector)
                node.output.append(self._name())
                for attribute in node.attribute:
                    if attribute.name in ("scan_output_axes", "scan_output_directions"):
                        attribute.ints.append(0)
                flat = self._add(graph, "Reshape", node.output[-1], self._flat)
                logs.setdefault(tensor, []).append(vector._replace(name=flat))
        return logs

    def _name(self) -> str:
        return f"tensorferry_tap_{next(self._numbers)}"

    def _add(self, graph: GraphProto, op: str, *inputs: str, **attributes: int) -> str:
        graph.node.append(helper.make_node(op, inputs, [name := self._name()], **attributes))  # type: ignore[arg-type]
        return name

    def _constant(self, array: np.ndarray) -> str:
        self._main.initializer.append(numpy_helper.from_array(array, name := self._name()))
        return name

    def _empty(self, like: _Vector) -> str:
        return self._constant(np.empty(0, helper.tensor_dtype_to_np_dtype(like.element)))


def _declare(values: Any, vector: _Vector) -> None:
    values.append(helper.make_tensor_value_info(vector.name, vector.element, [None]))
