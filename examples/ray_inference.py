"""Run a converted model over TFRecord shards with Ray Data, and write the predictions as Parquet.

    python examples/ray_inference.py FOLDER

It makes shards of the demo's test digits, and converts the demo model, both in FOLDER. It joins the cluster that
RAY_ADDRESS names, whose nodes must all see FOLDER and have tensorferry installed. Otherwise Ray starts one here.
"""

import importlib
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray.data

import tensorferry
from tensorferry.records import FixedLen, RecordWriter, read_ray

DIGITS = Path(__file__).parent / "digits"
SPEC = {"id": FixedLen((), "int64"), "label": FixedLen((), "int64"), "image": FixedLen((64,), "float32")}


class Classifier:
    """Ray keeps one in each of its actors, so the model is loaded once there."""

    def __init__(self, converted: str) -> None:
        sys.path.insert(0, converted)
        self.model = importlib.import_module("model").load().requires_grad_(False)

    def __call__(self, batch: pa.Table) -> pa.Table:
        images = batch["image"].combine_chunks().flatten().to_numpy().reshape(-1, 8, 8, 1)
        logits = self.model(images.copy())["logits"].numpy()
        return batch.select(["id", "label"]).append_column("prediction", pa.array(logits.argmax(1)))


def write_shards(name: Path) -> None:
    data = np.load(DIGITS / "digits.npz")
    with RecordWriter(name) as writer:
        for number, (image, label) in enumerate(zip(data["test_images"], data["test_labels"], strict=True)):
            writer.write_example({"id": number, "label": label, "image": image})


def main(folder: Path) -> None:
    shards, converted, predictions = folder / "digits.tfrecord@4", folder / "converted", folder / "predictions"
    write_shards(shards)
    tensorferry.convert(DIGITS / "saved_model", converted)

    read_ray(shards, SPEC).map_batches(
        Classifier,
        fn_constructor_args=[str(converted)],
        batch_size=128,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=1),
    ).write_parquet(str(predictions))

    table = pq.read_table(predictions)
    accuracy = np.mean(table["prediction"].to_numpy() == table["label"].to_numpy())
    print(f"Wrote {len(table)} predictions to {predictions}. Accuracy: {accuracy:.2%}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve())
