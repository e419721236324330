"""TFDS writes the folders of these tests, and is their oracle. Importing this module imports TensorFlow."""

import io
import json
import os

import numpy as np
import PIL.Image

os.environ["NO_GCE_CHECK"] = "true"
import tensorflow as tf
import tensorflow_datasets as tfds

from tensorferry.records import Ragged, RecordWriter

tfds.core.utils.gcs_utils._is_gcs_disabled = True
F = tfds.features


def write_folder(folder, features, splits):
    """`splits` maps names to lists of shards, each a list of examples."""
    folder.mkdir(parents=True)
    features.save_config(str(folder))
    for split, shards in splits.items():
        for number, examples in enumerate(shards):
            with RecordWriter(folder / f"made-{split}.tfrecord-{number:05d}-of-{len(shards):05d}") as writer:
                for example in examples:
                    writer.write(features.serialize_example(example))
    described = [{"name": name, "shardLengths": [str(len(s)) for s in shards]} for name, shards in splits.items()]
    info = {"name": "made", "version": "1.0.0", "fileFormat": "tfrecord", "splits": described}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    return folder


def encoded(pixels, form, mode=None, **options):
    image = PIL.Image.fromarray(pixels)
    (image.convert(mode) if mode else image).save(buffer := io.BytesIO(), form, **options)
    return buffer.getvalue()


def every_kind():
    """The features, and five examples."""
    random = np.random.default_rng(0)

    def ints(*shape, dtype=np.int32):
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)

    def floats(*shape, dtype=np.float32):
        return random.standard_normal(shape).astype(dtype)

    def tensor(shape, dtype, **options):
        return F.Tensor(shape=shape, dtype=dtype, **options)

    step = {
        "action": tensor((3,), np.float32),
        "camera": F.Image(shape=(4, 6, 3)),
        "exact": tensor((2,), np.float64, encoding="zlib"),
        "cloud": tensor((None, None), np.int16, encoding="bytes"),
        "words": F.Sequence(F.Text()),
        "deep": F.Sequence(F.Sequence(tensor((2,), np.int8))),
        "is_last": F.Scalar(np.bool_),
    }
    cases = {
        "audio": (F.Audio(shape=(None, 2), sample_rate=8000), lambda n: ints(n + 1, 2, dtype=np.int64)),
        "boxes": (
            F.Sequence({"box": F.BBoxFeature(), "label": F.ClassLabel(names=["cat", "é dog"])}),
            lambda n: [{"box": F.BBox(0.1, 0.2, 0.3, 0.4), "label": n % 2}] * n,
        ),
        "depth": (F.Image(shape=(2, 3, 1), dtype=np.float32), lambda n: floats(2, 3, 1)),
        "deep_colour": (F.Image(shape=(2, 3, 3), dtype=np.uint16), lambda n: ints(2, 3, 3, dtype=np.uint16)),
        "half": (tensor((2,), np.float16), lambda n: floats(2, dtype=np.float16)),
        "double": (tensor((), np.float64), lambda n: floats(dtype=np.float64)),
        "id": (np.int64, lambda n: n),
        "large": (tensor((2,), np.uint64), lambda n: ints(2, dtype=np.uint64)),
        "mask": (F.LabeledImage(labels=["sky", "road"]), lambda n: ints(n + 1, 2, 1, dtype=np.uint8)),
        "maybe": (tensor((2,), np.int16, optional=True), lambda n: ints(2, dtype=np.int16) if n % 2 else None),
        "middle": (tensor((2, None, 2), np.uint8), lambda n: ints(2, n + 1, 2, dtype=np.uint8)),
        "pair": (F.Sequence(np.int32, length=2), lambda n: ints(2)),
        "raw": (tensor((None,), np.uint16, encoding="bytes"), lambda n: ints(n + 1, dtype=np.uint16)),
        "rows": (F.Sequence(F.Sequence(np.int32)), lambda n: [ints(size) for size in range(n)]),
        "slash/name": (F.ClassLabel(names=["a", "b"]), lambda n: 1),
        "text": (F.Text(), lambda n: "é\0" * n),
        "translation": (F.Translation(["de", "en"]), lambda n: {"de": "ja", "en": "yes"}),
        "variable": (F.TranslationVariableLanguages(["de", "en"]), lambda n: {"de": ["a"] * n, "en": "b"}),
        "video": (F.Video(shape=(None, 2, 2, 3)), lambda n: ints(n, 2, 2, 3, dtype=np.uint8)),
        "steps": (
            F.Dataset(step),
            lambda n: [
                {
                    "action": floats(3),
                    "camera": ints(4, 6, 3, dtype=np.uint8),
                    "exact": floats(2, dtype=np.float64),
                    "cloud": ints(1 + i * (n % 2), 2, dtype=np.int16),
                    "words": ["w"] * i,
                    "deep": [ints(size, 2, dtype=np.int8) for size in range(i + 1)],
                    "is_last": i == n,
                }
                for i in range(n + 1)
            ],
        ),
    }
    features = F.FeaturesDict({name: feature for name, (feature, _) in cases.items()})
    return features, [{name: make(n) for name, (_, make) in cases.items()} for n in range(5)]


def read_with_tfds(folder, split, decoders=None):
    config = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    return tfds.builder_from_directory(str(folder)).as_dataset(split=split, read_config=config, decoders=decoders)


@tfds.decode.make_decoder()
def accurate_jpeg(data, feature):
    return tf.io.decode_jpeg(data, feature.shape[-1], dct_method="INTEGER_ACCURATE")


def assert_same(ours, theirs, where=""):
    """`theirs` is an element of a tf.data.Dataset."""
    if isinstance(theirs, tf.data.Dataset):
        for number, (our_step, their_step) in enumerate(zip(rows_of(ours), theirs, strict=True)):
            assert_same(our_step, their_step, f"{where}/{number}")
    elif isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), where
        for key in theirs:
            assert_same(ours[key], theirs[key], f"{where}/{key}")
    elif isinstance(theirs, tf.RaggedTensor):
        assert ours.offsets.tolist() == theirs.row_splits.numpy().tolist(), where
        assert_same(ours.values, theirs.values, where)
    elif isinstance(theirs.numpy(), bytes):
        assert ours == theirs.numpy(), where
    else:
        np.testing.assert_array_equal(ours, theirs.numpy(), where, strict=True)


def rows_of(stacked):
    if isinstance(stacked, dict):
        return [dict(zip(stacked, row, strict=True)) for row in zip(*map(rows_of, stacked.values()), strict=True)]
    if isinstance(stacked, Ragged) and isinstance(stacked.values, Ragged):
        inner = stacked.values
        bounds = [
            inner.offsets[start : stop + 1] for start, stop in zip(stacked.offsets, stacked.offsets[1:], strict=False)
        ]
        return [Ragged(inner.values[offsets[0] : offsets[-1]], offsets - offsets[0]) for offsets in bounds]
    return stacked.rows() if isinstance(stacked, Ragged) else list(stacked)
