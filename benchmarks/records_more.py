"""Peak memory on a file ten times larger, and the speed of writing and of reading one Example at a time.

    python benchmarks/records_more.py [--write] [--data FOLDER] [memory] [examples]

Exits with 1 if peak memory grows with the file.
"""

import argparse
import multiprocessing
import os
import re
import resource
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from records import scalars, tokens
from support.command import kept, make_parser, meets, parse
from support.figures import Table

from tensorferry import records

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

SMALL_FILE_RECORDS = 20_000  # of 4 KB
ALLOWED_GROWTH = 0.01  # of the added bytes
RUNS = 5  # The timing of threads moves one run's peak by a buffer or two.
READERS: dict[str, Callable[[Path], Iterable[Any]]] = {
    "`read_records`": records.read_records,
    "`read_batches`": lambda path: records.read_batches(path, 256),
    "`RecordDataset`": lambda path: records.RecordDataset(path, 256, shuffle=True, shuffle_bytes=32 << 20),
}


def peak_megabytes(reader: str, path: Path) -> float:
    deque(READERS[reader](path), maxlen=0)
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    # Linux's ru_maxrss starts from the parent's.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def write_files(folder: Path) -> None:
    row = np.random.default_rng(0).integers(4, size=1024).astype(np.float32)
    for name, times in (("small", 1), ("large", 10), ("small.gz", 1), ("large.gz", 10)):
        with records.RecordWriter(folder / name) as writer:
            for number in range(times * SMALL_FILE_RECORDS):
                writer.write_example({"embedding": row, "id": number})


def report_memory(options: argparse.Namespace) -> bool:
    folder, added_megabytes = kept(options, "records-memory", write_files), 9 * SMALL_FILE_RECORDS * 4096 / 1e6
    table = Table("records-memory", ["Reader", "Peak MB on 83 MB of records", "On 830 MB"], ["torch"], options)
    steady = True
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        for suffix, readers in (("", list(READERS)), (".gz", list(READERS)[1:])):
            paths = [folder / f"small{suffix}", folder / f"large{suffix}"]
            for reader in readers:
                small, large = (median(fresh.map(partial(peak_megabytes, reader), [path] * RUNS)) for path in paths)
                table.add(title := reader + ", gzip" * bool(suffix), f"{small:.0f}", f"{large:.0f}")
                steady &= meets(f"the growth of {title}", (large - small) / added_megabytes, at_most=ALLOWED_GROWTH)
    return steady


def best_seconds(work: Callable[..., object], *arguments: Any) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        work(*arguments)
        times.append(time.perf_counter() - start)
    return min(times)


def write_with_tensorferry(rows: list[dict[str, Any]], path: Path) -> None:
    with records.RecordWriter(path, force=True) as writer:
        for row in rows:
            writer.write_example(row)


def write_with_tensorflow(rows: list[dict[str, Any]], path: Path) -> None:
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(path)) as writer:
        for row in rows:
            example = tf.train.Example()
            for name, values in row.items():
                feature = example.features.feature[name]
                (feature.float_list if isinstance(values[0], float) else feature.int64_list).value.extend(values)
            writer.write(example.SerializeToString())
    with path.open("rb") as written:
        os.fsync(written.fileno())  # as RecordWriter does


def read_with_tensorferry(path: Path) -> None:
    deque(records.read_examples(path), maxlen=0)


def read_with_tensorflow(path: Path) -> None:
    import tensorflow as tf

    for batch in tf.data.TFRecordDataset(str(path), buffer_size=8 << 20).batch(256).as_numpy_iterator():
        for record in batch:
            for feature in tf.train.Example.FromString(record).features.feature.values():
                np.array(getattr(feature, feature.WhichOneof("kind")).value)


def report_speed(path: Path, options: argparse.Namespace) -> None:
    heads = ["Workload", "`write_example`, times TensorFlow", "`read_examples`, times TensorFlow"]
    table = Table("records-examples", heads, ["tensorflow"], options)
    for title, make in (("13 float and 27 int scalars", scalars), ("1,024 token ids, Zipf-distributed", tokens)):
        rows = list(islice(make(np.random.default_rng(0)), 4000))
        writing = best_seconds(write_with_tensorflow, rows, path) / best_seconds(write_with_tensorferry, rows, path)
        reading = best_seconds(read_with_tensorflow, path) / best_seconds(read_with_tensorferry, path)
        table.add(title, f"{writing:.1f}", f"{reading:.1f}")


def main() -> None:
    options = parse(make_parser(__doc__), ["memory", "examples"])
    steady = "memory" not in options.workloads or report_memory(options)
    if "examples" in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            report_speed(Path(folder, "examples"), options)
    sys.exit(not steady)


if __name__ == "__main__":
    main()
