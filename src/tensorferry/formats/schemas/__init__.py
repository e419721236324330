"""TensorFlow's protobuf messages, from the .proto files here. `scripts/build_schemas.py` compiles them.

They live in a private pool, so they cannot clash with a TensorFlow imported in the same process.
"""

from functools import cache
from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from tensorferry.errors import FormatError

_PACKAGES = {"SavedMetadata": "keras"}


@cache
def message_class(name: str) -> Any:
    """The class of a message, such as "GraphDef" or "OpDef.AttrDef"."""
    package = _PACKAGES.get(name, "tensorflow")
    return message_factory.GetMessageClass(schema_pool().FindMessageTypeByName(f"{package}.{name}"))


def parse_entry(name: str, data: bytes) -> Any:
    """A message that is stored as bytes inside another. Its error is a clause, like those of `decode_tensor`."""
    try:
        return message_class(name).FromString(data)
    except DecodeError as error:
        raise FormatError(f"an entry does not parse as a {name}") from error


@cache
def schema_pool() -> Any:
    pool = descriptor_pool.DescriptorPool()
    compiled = resources.files(__name__).joinpath("schemas.binpb").read_bytes()
    for file in descriptor_pb2.FileDescriptorSet.FromString(compiled).file:
        pool.AddSerializedFile(file.SerializeToString())
    return pool
