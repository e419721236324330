"""The latency of converted models, plain and optimized, beside TensorFlow's serving signature and ONNX Runtime.

    python benchmarks/models.py [--write] [--data FOLDER] [--avx2] [MODEL...]

Image models get one image, and the others 8 sequences. Every side has a process of its own, with all of the machine's
cores and otherwise default settings. The sides take turns, and each one's median call counts. ONNX Runtime runs what
tf2onnx makes of the model. Exits with 1 if a result is wrong, or a ratio misses its target.
"""

import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from support.command import kept, make_parser, meets, parse
from support.figures import Table
from support.networks import NETWORKS, Arrays, saved_network

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

THREADS = os.cpu_count() or 1
WORST_TO_TENSORFLOW, MEAN_TO_ONNX_RUNTIME = 0.9, 1.25
TURNS, CALLS_A_TURN = 7, 6

Call = Callable[[], dict[str, Any]]


def with_tensorflow(model: Path, given: Arrays) -> Call:
    import tensorflow as tf

    loaded = tf.saved_model.load(str(model))
    tensors = {name: tf.constant(array) for name, array in given.items()}
    return lambda: loaded.signatures["serving_default"](**tensors)


def export_to_onnx(model: Path, folder: Path) -> None:
    import onnx

    file = folder / "model.onnx"
    command = [sys.executable, "-m", "tf2onnx.convert", "--saved-model", model, "--output", file, "--opset", "17"]
    subprocess.run(command, check=True, capture_output=True)
    exported = onnx.load(file)
    _spell_out_erfc(exported.graph)
    onnx.save(exported, file)


def with_onnx_runtime(model: Path, given: Arrays) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    session = onnxruntime.InferenceSession(f"{model.parent}-onnx/model.onnx", options)
    names = [output.name for output in session.get_outputs()]
    return lambda: dict(zip(names, session.run(None, given), strict=True))


def _spell_out_erfc(graph: Any) -> None:
    """tf2onnx passes on TensorFlow's Erfc, which ONNX lacks."""
    from onnx import helper, numpy_helper

    nodes = []
    for node in graph.node:
        if node.op_type == "Erfc":
            nodes.append(helper.make_node("Erf", node.input, [f"{node.name}/erf"]))
            nodes.append(helper.make_node("Sub", ["erfc/one", f"{node.name}/erf"], node.output))
        else:
            nodes.append(node)
    graph.initializer.append(numpy_helper.from_array(np.float32(1), "erfc/one"))
    del graph.node[:]
    graph.node.extend(nodes)


def with_plain(model: Path, given: Arrays, optimize: bool = False) -> Call:
    import torch

    import tensorferry

    torch.set_num_threads(THREADS)
    torch.set_grad_enabled(False)
    module = tensorferry.load(model, optimize=optimize)
    tensors = {name: torch.from_numpy(array) for name, array in given.items()}
    return lambda: module(**tensors)


def with_optimized(model: Path, given: Arrays) -> Call:
    return with_plain(model, given, optimize=True)


def without_compiler(model: Path, given: Arrays) -> Call:
    os.environ |= {"CC": "false", "XDG_CACHE_HOME": str(Path(tempfile.gettempdir(), "no such cache"))}
    return with_optimized(model, given)


def hold_to_avx2() -> None:
    os.environ |= {"ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}


SIDES = (with_tensorflow, with_onnx_runtime, with_plain, with_optimized, without_compiler)


@cache
def prepared(side: Callable[[Path, Arrays], Call], name: str, data: Path) -> tuple[Call, Arrays, float]:
    """The call, its results, and the seconds that its first run took."""
    model, batch = saved_network(name, data)
    call = side(model, {key: array[:1] if key == "image" else array for key, array in batch.items()})
    start = time.perf_counter()
    results = call()
    return call, {key: np.asarray(value) for key, value in results.items()}, time.perf_counter() - start


def first_call(side: Callable[[Path, Arrays], Call], name: str, data: Path) -> tuple[Arrays, float]:
    return prepared(side, name, data)[1:]


def take_turn(side: Callable[[Path, Arrays], Call], name: str, data: Path) -> list[float]:
    call = prepared(side, name, data)[0]
    seconds: list[float] = []
    while len(seconds) < 2 + CALLS_A_TURN or sum(seconds) < 0.1:
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    time.sleep(0.05)  # Idle workers spin for a while, which would slow the next side.
    return seconds[2:]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--avx2", action="store_true", help="hold torch's oneDNN and MKL to AVX2, but not the peers")
    options = parse(parser, NETWORKS)
    for name in options.workloads:
        kept(options, f"{name}-onnx", partial(export_to_onnx, saved_network(name, options.data)[0]))
    heads = ["Model", "TensorFlow, ms", "Plain", "Optimized", "Optimized, to ONNX Runtime"]
    heads += ["The same without a C compiler", "First call, s"]
    table = Table("models", heads, ["torch", "tensorflow", "onnxruntime"], options)
    ratios, verdicts = [], []
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = {side: stack.enter_context(ProcessPoolExecutor(1, spawn)) for side in SIDES}
        # Held like this, TensorFlow falls back to reference convolutions, which take many seconds a call.
        for side in (with_plain, with_optimized, without_compiler) if options.avx2 else ():
            processes[side].submit(hold_to_avx2).result()
        for name in options.workloads:
            first = {side: processes[side].submit(first_call, side, name, options.data).result() for side in SIDES}
            for side in SIDES:
                for key, expected in first[with_tensorflow][0].items():
                    limit = 2e-3 * np.abs(expected).max()
                    np.testing.assert_allclose(first[side][0][key], expected, 0, limit, err_msg=side.__name__)
            seconds = {side: [] for side in SIDES}
            for side in SIDES * TURNS:
                seconds[side] += processes[side].submit(take_turn, side, name, options.data).result()
            tensorflow, onnx_runtime, plain, optimized, uncompiled = map(statistics.median, seconds.values())
            ratios.append(
                (plain / tensorflow, optimized / tensorflow, optimized / onnx_runtime, uncompiled / onnx_runtime)
            )
            cells = [f"{ratio:.2f}" for ratio in ratios[-1]]
            table.add(name, f"{tensorflow * 1e3:.1f}", *cells, f"{first[with_optimized][1]:.2f}")
            verdicts.append(meets(f"{name}, to TensorFlow", ratios[-1][1], at_most=WORST_TO_TENSORFLOW))
    if not options.is_partial:
        means = [statistics.geometric_mean(column) for column in zip(*ratios, strict=True)]
        table.add("Geometric mean", "", *(f"{mean:.2f}" for mean in means), "")
        verdicts.append(meets("the mean, to ONNX Runtime", means[2], at_most=MEAN_TO_ONNX_RUNTIME))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
