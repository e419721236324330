"""Read an ONNX file. External data stays on disk until a tensor is asked for."""

from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message

from tensorferry.errors import FormatError
from tensorferry.formats.file_kinds import FETCH_AGAIN, ONNX, identify, read_bytes


def read_model(path: Path) -> onnx.ModelProto:
    kind = identify(path)
    if kind is not None and kind is not ONNX:
        raise FormatError(f"{path} is {kind.description}. {kind.advice}")
    try:
        model = onnx.ModelProto.FromString(read_bytes(path))
    except DecodeError as error:
        raise FormatError(f"{path} is cut short, damaged, or no ONNX model. {FETCH_AGAIN}") from error
    # The opsets follow the graph in the file, so one that ends between the two still parses.
    if not model.HasField("graph") or not model.opset_import:
        lacking = "opset" if model.HasField("graph") else "graph"
        raise FormatError(f"{path} holds no {lacking}, so it is cut short or no ONNX model. {FETCH_AGAIN}")
    return model


def data_locations(message: Message) -> Iterator[onnx.StringStringEntryProto]:
    """The entry that names each external tensor's file, anywhere in a model."""
    if isinstance(message, onnx.TensorProto):
        yield from (entry for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                yield from data_locations(inner)
