"""The whole way from a model file to PyTorch."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from tensorferry.emit.folder import instantiate, write_folder
from tensorferry.emit.manifest import manifest
from tensorferry.emit.source import write_source
from tensorferry.frontends.choice import Selection, read_program
from tensorferry.graph.ir import Program
from tensorferry.graph.passes import improve
from tensorferry.graph.trainable import TrainableChoice
from tensorferry.outputs import new_folder, refuse_filled_folder

PathLike = str | os.PathLike[str]
Names = Sequence[str] | str | None


def load(
    path: PathLike,
    *,
    signature: str | None = None,
    tags: Names = None,
    inputs: Names = None,
    outputs: Names = None,
    trainable: Names = None,
    frozen: Names = None,
) -> nn.Module:
    """Convert a model in memory, and return it in eval mode.

    The module has `input_names` and `output_names`. It takes tensors or NumPy arrays, by position or by name, and
    returns a dict by output name.

    Args:
        path: A SavedModel, a frozen graph, a TF1 `.meta` file, a Keras 2 `.h5` file or an ONNX model: the folder, or
            any file of the model.
        signature: Defaults to `serving_default`, else the only one.
        tags: Defaults to `serve`.
        inputs: Tensors to feed, as `"x:0"` or `"x"`; for Keras, layers. They may cut the graph anywhere.
        outputs: Tensors to return.
        trainable: Shell-style patterns for the original names of weights to make parameters.
        frozen: The same, for weights to make buffers.
    """
    return instantiate(write_source(translate(path, signature, tags, inputs, outputs, trainable, frozen)))


def convert(
    path: PathLike,
    out: PathLike,
    *,
    signature: str | None = None,
    tags: Names = None,
    inputs: Names = None,
    outputs: Names = None,
    trainable: Names = None,
    frozen: Names = None,
    force: bool = False,
) -> dict[str, Any]:
    """Write the source that `load` runs, with its weights, to the folder `out`. Return the manifest.

    The folder needs no tensorferry: in it, `import model; model.load()` gives the module. `force` allows a folder that
    is not empty, and replaces only the files that a conversion writes. The other options are those of `load`.
    """
    refuse_filled_folder(Path(out), force=force)
    program = translate(path, signature, tags, inputs, outputs, trainable, frozen)
    source = write_source(program)
    description = manifest(program, source)
    with new_folder(out, force=force) as folder:
        write_folder(folder, source, description)
    return description


def translate(
    path: PathLike,
    signature: str | None = None,
    tags: Names = None,
    inputs: Names = None,
    outputs: Names = None,
    trainable: Names = None,
    frozen: Names = None,
) -> Program:
    selection = Selection(signature, tags, _listed(inputs), _listed(outputs))
    program = read_program(path, selection, TrainableChoice(_listed(trainable) or (), _listed(frozen) or ()))
    improve(program)
    return program


def _listed(names: Names) -> list[str] | None:
    return None if names is None else [names] if isinstance(names, str) else list(names)
