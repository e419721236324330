import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf
from google.protobuf import descriptor_pb2, descriptor_pool
from tensorflow.core.protobuf import debug_event_pb2, tensor_bundle_pb2  # noqa: F401  (They fill the default pool.)
from tensorflow.core.util import saved_tensor_slice_pb2  # noqa: F401
from tensorflow.python.framework import op_def_registry
from tf_keras.protobuf import saved_metadata_pb2

from tensorferry.formats import schemas
from tensorferry.formats.op_defs import op_def
from tensorferry.formats.schemas import message_class, schema_pool

COMPILED = Path(schemas.__file__).with_name("schemas.binpb")
FILES = descriptor_pb2.FileDescriptorSet.FromString(COMPILED.read_bytes()).file


def outline(message):
    """All of a message's definition that parsing depends on."""
    fields = {
        field.name: (
            field.number,
            field.type,
            field.is_repeated,
            field.has_presence,
            field.containing_oneof and field.containing_oneof.name,
            field.message_type and field.message_type.name,
            field.enum_type and {value.name: value.number for value in field.enum_type.values},
        )
        for field in message.fields
    }
    return fields, {nested.name: outline(nested) for nested in message.nested_types}


@pytest.mark.parametrize(
    "name", [message.name for file in FILES if file.package == "tensorflow" for message in file.message_type]
)
def test_message_matches_tensorflow(name):
    theirs = descriptor_pool.Default().FindMessageTypeByName(f"tensorflow.{name}")
    assert outline(message_class(name).DESCRIPTOR) == outline(theirs)
    assert message_class(name).DESCRIPTOR is not theirs


@pytest.mark.parametrize("name", ["SavedMetadata", "SavedObject"])
def test_message_matches_keras(name):
    ours = schema_pool().FindMessageTypeByName(f"keras.{name}")
    assert outline(ours) == outline(getattr(saved_metadata_pb2, name).DESCRIPTOR)


def test_descriptor_set_is_current(tmp_path):
    script = Path(__file__).parents[2] / "scripts/build_schemas.py"
    subprocess.run([sys.executable, script, "-o", tmp_path / "fresh"], check=True)
    fresh = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "fresh").read_bytes()).file
    assert [file for file in fresh if "google" not in file.name] == [f for f in FILES if "google" not in f.name]


def test_op_table_matches_the_registry():
    def essentials(op):
        arguments = [
            [(arg.name, arg.type, arg.type_attr, arg.number_attr, arg.type_list_attr, arg.is_ref) for arg in side]
            for side in (op.input_arg, op.output_arg)
        ]
        attrs = [(attr.name, attr.type, str(attr.default_value), str(attr.allowed_values)) for attr in op.attr]
        return arguments, attrs, op.is_stateful

    names = [name for name in dir(tf.raw_ops) if name[0].isupper()]
    assert len(names) > 1000
    for name in names:
        assert op_def(name) is not None, name
        assert essentials(op_def(name)) == essentials(op_def_registry.get(name)), name
        assert not op_def(name).summary


def test_op_table_has_internal_ops_and_no_others():
    assert op_def("_FusedConv2D").name == "_FusedConv2D"
    assert op_def("MyOp") is None
