"""The peak memory and the speed of `tensorferry records export`, on an input and on one ten times larger.

    python benchmarks/parquet_export.py

Exits with 1 if peak memory grows with the input.
"""

import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from tensorferry import records

SMALL_RECORDS = 50_000  # of 3 KB
ALLOWED_GROWTH = 0.02  # of the added bytes; allocators and the timing of threads move the peak by a row group
# Linux's ru_maxrss starts from the parent's, so the export is the child of a small process that reports on it.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""
COMMAND = [sys.executable, "-c", "from tensorferry.cli import main; main()", "records", "export"]


def write_shards(folder: Path, count: int) -> int:
    """Each shard has a feature of its own. Returns the bytes written."""
    random = np.random.default_rng(0)
    rows = [{"embedding": random.random(256, np.float32), "image": random.bytes(2000)} for _ in range(5000)]
    for shard in range(4):
        with records.RecordWriter(folder / f"shard-{shard}") as writer:
            for number, row in enumerate(islice(cycle(rows), count // 4)):
                writer.write_example(row | {"id": number, f"only_in_{shard}": [number] * (number % 3)})
    return sum(file.stat().st_size for file in folder.iterdir())


def export(count: int) -> tuple[int, int]:
    with tempfile.TemporaryDirectory() as scratch:
        shards, output = Path(scratch, "shards"), Path(scratch, "out.parquet")
        size = write_shards(shards, count)
        start = time.perf_counter()
        peak = int(subprocess.check_output([sys.executable, "-c", MEASURE, *COMMAND, shards, "-o", output]))
        seconds = time.perf_counter() - start
        assert pq.read_metadata(output).num_rows == count
    print(f"| {size / 1e6:,.0f} MB | {peak / 1e6:.0f} | {seconds:.1f} |", flush=True)
    return size, peak


def main() -> None:
    print("| Input | Peak MB | Seconds |\n|---:|---:|---:|")
    (small, small_peak), (large, large_peak) = export(SMALL_RECORDS), export(10 * SMALL_RECORDS)
    sys.exit(large_peak - small_peak > ALLOWED_GROWTH * (large - small))


if __name__ == "__main__":
    main()
