"""The latency of converted models, plain and optimized, beside TensorFlow's serving signature and ONNX Runtime.

    python benchmarks/models.py [--zoo FOLDER] [--no-compile] [MODEL...]

Each model runs on its first recorded input. Every side has a process of its own, with all of the machine's cores and
otherwise default settings. The sides take turns, and each one's median call counts. ONNX Runtime runs what tf2onnx
makes of the model. Exits with 1 if a result is wrong, or a ratio misses its target.
"""

import argparse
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
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

TOOLS = Path(__file__).resolve().parents[2] / "shared" / "tools"
sys.path.append(str(TOOLS))
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

MODELS = ("resnet50", "mobilenet_v2", "transformer", "lstm_tagger")
THREADS = os.cpu_count() or 1
MEAN_TARGET, WORST_TARGET = 0.8, 1.05
TURNS, CALLS_A_TURN = 7, 8

Arrays = dict[str, np.ndarray]
Call = Callable[[], dict[str, Any]]


def with_tensorflow(model: Path, given: Arrays) -> Call:
    import tensorflow as tf

    loaded = tf.saved_model.load(str(model))
    tensors = {name: tf.constant(array) for name, array in given.items()}
    return lambda: loaded.signatures["serving_default"](**tensors)


def with_onnx_runtime(model: Path, given: Arrays) -> Call:
    import onnx
    import onnxruntime

    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.onnx")
        command = [sys.executable, "-m", "tf2onnx.convert", "--saved-model", model, "--output", file, "--opset", "17"]
        subprocess.run(command, check=True, capture_output=True)
        exported = onnx.load(file)
    _spell_out_erfc(exported.graph)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    session = onnxruntime.InferenceSession(exported.SerializeToString(), options)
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


def with_plain(model: Path, given: Arrays, optimize: bool = False, compiles: bool = False) -> Call:
    import torch

    import tensorferry

    torch.set_num_threads(THREADS)
    torch.set_grad_enabled(False)
    module = tensorferry.load(model, optimize=optimize)
    run = torch.compile(module, options={"freezing": True}) if compiles else module
    tensors = {name: torch.from_numpy(array) for name, array in given.items()}
    return lambda: run(**tensors)


def with_optimized(model: Path, given: Arrays) -> Call:
    return with_plain(model, given, optimize=True)


def with_compiled(model: Path, given: Arrays) -> Call:
    return with_plain(model, given, optimize=True, compiles=True)


@cache
def prepared(side: Callable[[Path, Arrays], Call], case: Path) -> tuple[Call, float]:
    """The call, checked against the recorded result, and the seconds that its first run took."""
    from model_cases import difference, read_case

    spec, ((given, expected), *_) = read_case(case)
    call = side(case / spec["model"], given)
    start = time.perf_counter()
    results = call()
    first = time.perf_counter() - start
    for name, value in expected.items():
        if problem := difference(np.asarray(results[name]), value, spec["tolerance"]):
            raise SystemExit(f"{side.__name__} on {case.name}, output {name}: {problem}")
    return call, first


def take_turn(side: Callable[[Path, Arrays], Call], case: Path) -> tuple[list[float], float]:
    call, first = prepared(side, case)
    seconds = []
    for _ in range(2 + CALLS_A_TURN):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    time.sleep(0.1)  # Idle workers spin for a while, which would slow the next side.
    return seconds[2:], first


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", default=MODELS, help=f"default: {', '.join(MODELS)}")
    parser.add_argument("--zoo", type=Path, help="the folder that make_zoo.py wrote; by default it is run")
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="leave out torch.compile")
    arguments = parser.parse_args()
    if not TOOLS.is_dir():
        sys.exit(f"The models and their recorded results come from {TOOLS}, which is missing.")
    sides = [with_tensorflow, with_onnx_runtime, with_plain, with_optimized, *[with_compiled] * arguments.compile]

    heads = ["Model", "TensorFlow, ms", "Plain", "Optimized", "Optimized, to ONNX Runtime", "First call, ms"]
    heads += ["Compiled", "Its first call, s"] * arguments.compile
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    ratios = []
    with ExitStack() as stack:
        zoo = arguments.zoo or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if not arguments.zoo:
            subprocess.run([sys.executable, "-B", TOOLS / "make_zoo.py", zoo], check=True, capture_output=True)
        spawn = multiprocessing.get_context("spawn")
        processes = {side: stack.enter_context(ProcessPoolExecutor(1, spawn)) for side in sides}
        for name in arguments.models:
            seconds, first = {side: [] for side in sides}, {}
            for side in sides * TURNS:
                turn, first[side] = processes[side].submit(take_turn, side, zoo / name).result()
                seconds[side] += turn
            tensorflow, onnx_runtime, plain, optimized, *compiled = map(statistics.median, seconds.values())
            ratios.append((plain / tensorflow, optimized / tensorflow, optimized / onnx_runtime))
            cells = [name, f"{tensorflow * 1e3:.1f}", *(f"{ratio:.2f}" for ratio in ratios[-1])]
            cells.append(f"{first[with_optimized] * 1e3:.0f}")
            cells += [f"{compiled[0] / tensorflow:.2f}", f"{first[with_compiled]:.0f}"] if compiled else []
            print(f"| {' | '.join(cells)} |", flush=True)
    means = [statistics.geometric_mean(column) for column in zip(*ratios, strict=True)]
    print(f"| Geometric mean | | {' | '.join(f'{mean:.2f}' for mean in means)} | |")
    sys.exit(means[1] > MEAN_TARGET or max(optimized for _, optimized, _ in ratios) > WORST_TARGET)


if __name__ == "__main__":
    main()
