"""The third-party files, with TensorFlow as the oracle."""

import csv
import json

import numpy as np
import pytest
from records.cases import from_core, from_protobuf, until_error

from tensorferry.records import (
    Ragged,
    SerializedTensor,
    VarLen,
    read_batches,
    read_examples,
    read_records,
    read_sequence_examples,
)


@pytest.fixture(scope="module")
def real_files(shared, tf):
    """The path, the kind of message and TensorFlow's records for each."""
    folder = shared / "data/records/real"
    files = []
    for row in csv.DictReader((folder / "SOURCES.tsv").read_text().splitlines(), delimiter="\t"):
        path = str(folder / row["file"])
        batches = tf.data.TFRecordDataset(path, row["compression"].replace("none", "")).batch(1000)
        records = [record for batch in batches.as_numpy_iterator() for record in batch]
        assert len(records) == int(row["records_per_TF"])
        files.append((path, row["message_kind"], records))
    return files


def described(features):
    return {name: from_protobuf(feature) for name, feature in features.items()}


def without_kindless(name_to_values, expected):
    return {
        name: from_core(values) if expected[name][0] else (None, values.tolist())
        for name, values in name_to_values.items()
    }


def test_real_files_give_tensorflows_records(real_files, both_paths):
    for path, _, records in real_files:
        assert list(read_records(path)) == records


def test_real_examples_decode_as_protobuf_decodes_them(real_files, tf):
    for path, kind, records in real_files:
        if kind == "Example":
            for ours, record in zip(read_examples(path), records, strict=True):
                expected = described(tf.train.Example.FromString(record).features.feature)
                assert without_kindless(ours, expected) == expected
        elif kind == "SequenceExample":
            for (context, lists), record in zip(read_sequence_examples(path), records, strict=True):
                message = tf.train.SequenceExample.FromString(record)
                expected = described(message.context.feature)
                assert without_kindless(context, expected) == expected
                assert {name: [from_core(step)[1] for step in steps] for name, steps in lists.items()} == {
                    name: [from_protobuf(step)[1] for step in steps.feature]
                    for name, steps in message.feature_lists.feature_list.items()
                }


def test_real_batches_with_an_inferred_spec_are_those_of_parse_example(real_files, tf, both_paths):
    for path, kind, records in real_files:
        if kind != "Example":
            continue
        (batch,) = read_batches(path, len(records))
        spec = {}
        for name, ours in batch.items():
            dtype = tf.as_dtype((ours.values if isinstance(ours, Ragged) else ours).dtype)
            ragged = tf.io.RaggedFeature(dtype)
            spec[name] = ragged if isinstance(ours, Ragged) else tf.io.FixedLenFeature(ours.shape[1:], dtype)
        for name, theirs in tf.io.parse_example(records, spec).items():
            if isinstance(batch[name], Ragged):
                np.testing.assert_array_equal(batch[name].values, theirs.values.numpy(), strict=True)
                np.testing.assert_array_equal(batch[name].offsets, theirs.row_splits.numpy())
            else:
                np.testing.assert_array_equal(batch[name], theirs.numpy(), strict=True)


def test_real_sequence_examples_lose_no_step_in_batches(real_files):
    for path, kind, records in real_files:
        if kind == "SequenceExample":
            (batch,) = read_batches(path, len(records))
            columns = {name: value.rows() for name, value in batch.items() if isinstance(value, Ragged)}
            for index, (_, lists) in enumerate(read_sequence_examples(path)):
                for name, steps in lists.items():
                    ours = [np.ravel(np.asarray(step, object)).tolist() for step in columns[name][index]]
                    assert repr(ours) == repr([step.tolist() for step in steps])


def test_odd_files_give_what_is_expected(shared, both_paths):
    def plain(values):
        return [value.hex() if isinstance(value, bytes) else value for value in values.tolist()]

    folder = shared / "data/records/odd"
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        path = folder / name
        if "error_after" in expected:
            for items in (read_examples(path), read_batches(path, 1), read_batches(path, 1, {"x": VarLen(kind(name))})):
                given, error = until_error(items)
                assert (len(given), error.record, error.path) == (expected["error_after"],) * 2 + (str(path),)
            continue
        assert [plain(example.get("x", np.empty(0))) for example in read_examples(path)] == expected["x"]
        if name != "wrong_kind.tfrecord":
            batches = read_batches(path, 2, {"x": VarLen(kind(name))})
            assert [plain(row) for batch in batches for row in batch["x"].rows()] == expected["x"]


def kind(name):
    if "bytes_" in name and "float" not in name:
        return "bytes"
    return "float32" if "float" in name and "oneof" not in name else "int64"


def test_the_sample_of_serialized_tensors(shared, tf):
    path = shared / "data/records/odd/serialize_tensor.tfrecord"
    for record in read_records(path):
        features = tf.train.Example.FromString(record).features.feature if record.startswith(b"\n") else {}
        stored = [value for feature in features.values() for value in feature.bytes_list.value] or [record]
        for data in stored:
            ours = SerializedTensor()(data)
            np.testing.assert_array_equal(ours, tf.io.parse_tensor(data, tf.as_dtype(ours.dtype)).numpy())
