"""How fast `read_tfds` reads robot episodes to NumPy, beside TFDS.

    python benchmarks/tfds.py [FOLDER...]

Without a folder it takes the Bridge sample in ../shared, if that is there, and a made-up set with larger images.
Every image is decoded. The readers take turns, and each one's median pass counts; building the pipeline does not.
Exits with 1 if `read_tfds` is not twice as fast as TFDS's own iteration on the Bridge sample.
"""

import io
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from tensorferry import records

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["NO_GCE_CHECK"] = "true"

import tensorflow as tf
import tensorflow_datasets as tfds

tfds.core.utils.gcs_utils._is_gcs_disabled = True

BRIDGE = Path(__file__).resolve().parents[2] / "shared/data/records/tfds/bridge_dataset/1.0.0"
TARGET = 2
PASSES = 5
LONGEST_EPISODE = 10**6


def make_larger_set(folder: Path) -> Path:
    step = {
        "image": tfds.features.Image(shape=(256, 256, 3), encoding_format="jpeg"),
        "action": tfds.features.Tensor(shape=(7,), dtype=np.float32),
    }
    features = tfds.features.FeaturesDict({"steps": tfds.features.Dataset(step)})
    folder.mkdir()
    features.save_config(str(folder))
    random = np.random.default_rng(0)

    def picture() -> bytes:
        coarse = PIL.Image.fromarray(random.integers(256, size=(24, 24, 3), dtype=np.uint8))
        coarse.resize((256, 256), PIL.Image.Resampling.BICUBIC).save(buffer := io.BytesIO(), "JPEG", quality=90)
        return buffer.getvalue()

    with records.RecordWriter(folder / "larger-train.tfrecord@4") as writer:
        for _ in range(32):
            writer.write_example({"steps/image": [picture() for _ in range(40)], "steps/action": random.random(280)})
    splits = [{"name": "train", "shardLengths": [8] * 4}]
    (folder / "dataset_info.json").write_text(json.dumps({"name": "larger", "version": "1.0.0", "splits": splits}))
    return folder


def steps_in(episode: dict[str, Any]) -> int:
    return len(tf.nest.flatten(episode["steps"])[0])


def readers(folder: Path) -> dict[str, Callable[[], int]]:
    """Each returns its number of steps."""
    episodes = tfds.builder_from_directory(str(folder)).as_dataset(split="train")
    stacked = episodes.map(
        lambda episode: episode | {"steps": episode["steps"].batch(LONGEST_EPISODE).get_single_element()},
        num_parallel_calls=tf.data.AUTOTUNE,
    ).prefetch(tf.data.AUTOTUNE)
    return {
        "ours": lambda: sum(map(steps_in, records.read_tfds(folder))),
        "plain": lambda: sum(1 for episode in tfds.as_numpy(episodes) for _ in episode["steps"]),
        "tuned": lambda: sum(map(steps_in, stacked.as_numpy_iterator())),
    }


def report(folder: Path) -> float:
    times: dict[str, list[float]] = {}
    counts = set()
    chosen = readers(folder)
    for _ in range(PASSES + 1):
        for name, read in chosen.items():
            start = time.perf_counter()
            counts.add(read())
            times.setdefault(name, []).append(time.perf_counter() - start)
    (steps,) = counts
    ours, plain, tuned = (statistics.median(seconds[1:]) for seconds in times.values())
    print(
        f"| {records.tfds_info(folder).name} | {steps / ours:,.0f} | {plain / ours:.1f} | {tuned / ours:.1f} |",
        flush=True,
    )
    return plain / ours


def main() -> None:
    print("| Data set | Steps/s | Times TFDS, step by step | Times TFDS, stacked in the graph |\n|---|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(name) for name in sys.argv[1:]]
        folders = folders or [*[BRIDGE] * BRIDGE.is_dir(), make_larger_set(Path(scratch, "1.0.0"))]
        ratios = {folder: report(folder) for folder in folders}
    sys.exit(ratios.get(BRIDGE, TARGET) < TARGET)


if __name__ == "__main__":
    main()
