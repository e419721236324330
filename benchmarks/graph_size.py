"""How conversion time grows with the size of the graph.

    python benchmarks/graph_size.py

The graph is one long chain of residual blocks, each with a linear layer, an activation and a reshape by its own shape.
"""

import gc
import statistics
import sys
import tempfile
import timeit
import warnings
from pathlib import Path

import numpy as np
import tensorflow as tf
from support.command import make_parser, meets, parse
from support.figures import Table

import tensorferry

RUNS = {5_000: 5, 50_000: 3}


def write_chain(path: Path, nodes: int) -> int:
    """TensorFlow builds one block, which is then repeated: it is far slower than the converter at this size."""
    with tf.Graph().as_default() as block:
        x = tf.compat.v1.placeholder(tf.float32, [None, 4], "x")
        y = x @ tf.constant(np.eye(4, dtype=np.float32), name="kernel") + tf.constant([0.1] * 4, name="bias")
        tf.add(x, 0.001 * tf.reshape(tf.tanh(y), [tf.shape(y)[0], -1]), name="y")
    placeholder, *body = block.as_graph_def().node
    graph, previous = tf.compat.v1.GraphDef(node=[placeholder]), "x"
    while len(graph.node) < nodes:
        scope = f"block{len(graph.node)}"
        for original in body:
            inputs = [previous if name == "x" else f"{scope}/{name}" for name in original.input]
            graph.node.add(name=f"{scope}/{original.name}", op=original.op, input=inputs, attr=original.attr)
        previous = f"{scope}/y"
    path.write_bytes(graph.SerializeToString())
    return len(graph.node)


def tidy() -> None:
    """A run pays for its own collections, which `timeit` would turn off, but not for the garbage of the run before."""
    gc.collect()
    gc.enable()


def main() -> None:
    options = parse(make_parser(__doc__))
    warnings.simplefilter("ignore", tensorferry.ConversionWarning)
    table, seconds = Table("graph-size", ["Nodes", "Seconds"], ["torch"], options), []
    with tempfile.TemporaryDirectory() as folder:
        path, out = Path(folder, "graph.pb"), Path(folder, "out")
        write_chain(path, 100)
        tensorferry.load(path)  # imports
        for size, runs in RUNS.items():
            nodes = write_chain(path, size)
            times = timeit.repeat(lambda: tensorferry.convert(path, out, force=True), tidy, number=1, repeat=runs)
            seconds.append(statistics.median(times))
            table.add(f"{nodes:,}", f"{seconds[-1]:.2f}")
    sys.exit(not meets("the time of ten times the nodes", seconds[1] / seconds[0], at_most=12))


if __name__ == "__main__":
    main()
