"""What a replay saves: an optimized model's repeated call, beside the same model's `forward` in Python.

    python benchmarks/replay.py [--write] [--data FOLDER] [MODEL...]

Both sides use the same kernels and all cores. They take turns in one process, and each one's median call counts.
"""

import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial

import torch
from support.command import make_parser, parse
from support.figures import Table
from support.networks import NETWORKS, saved_network

import tensorferry

BATCHES = (1, 16)
WARM_UP_CALLS, TURNS, SECONDS_A_TURN = 16, 9, 0.1


def median_seconds(calls: list[Callable[[], object]]) -> list[float]:
    seconds: list[list[float]] = [[] for _ in calls]
    for call in calls * WARM_UP_CALLS:
        call()
    for call, own in list(zip(calls, seconds, strict=True)) * TURNS:
        end = time.perf_counter() + SECONDS_A_TURN
        while (start := time.perf_counter()) < end:
            call()
            own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in seconds]


def main() -> None:
    options = parse(make_parser(__doc__), NETWORKS)
    table = Table("replay", ["Model", *(f"Replay to Python, batch {size}" for size in BATCHES)], ["torch"], options)
    warnings.simplefilter("ignore", tensorferry.ConversionWarning)
    for name in options.workloads:
        path, inputs = saved_network(name, options.data)
        model, samples = tensorferry.load(path, optimize=True), torch.from_numpy(*inputs.values())
        cells = []
        for size in BATCHES:
            x = samples[torch.arange(size) % len(samples)]
            in_python = partial(type(model).forward.__wrapped__, model, x)
            replayed, unreplayed = median_seconds([partial(model.forward, x), in_python])
            cells.append(f"{replayed / unreplayed:.2f}")
        table.add(name, *cells)


if __name__ == "__main__":
    main()
