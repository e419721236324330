"""The whole way from a model file to PyTorch."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from tensorferry.emit.folder import instantiate, write_folder
from tensorferry.emit.manifest import manifest
from tensorferry.emit.source import write_source
from tensorferry.errors import TensorferryError
from tensorferry.formats.remote import local_model
from tensorferry.frontends.blame import refusing_misfits
from tensorferry.frontends.choice import Selection, read_program
from tensorferry.graph import optimizations
from tensorferry.graph.ir import Program
from tensorferry.graph.passes import improve
from tensorferry.graph.trainable import TrainableChoice
from tensorferry.limits import room_for_nesting
from tensorferry.outputs import new_folder, refuse_filled_folder

PathLike = str | os.PathLike[str]
Names = Sequence[str] | str | None


@room_for_nesting()
def load(
    path: PathLike,
    *,
    signature: str | None = None,
    tags: Names = None,
    inputs: Names = None,
    outputs: Names = None,
    trainable: Names = None,
    frozen: Names = None,
    optimize: bool = False,
) -> nn.Module:
    """Convert a model in memory, and return it in eval mode.

    The module has `input_names` and `output_names`. It takes tensors or NumPy arrays, by position or by name, and
    returns a dict by output name.

    Args:
        path: A SavedModel, a frozen graph, a TF1 `.meta` file, a Keras 2 `.h5` file or an ONNX model: the folder, or
            any file of the model. It may be a URL that fsspec opens.
        signature: Defaults to `serving_default`, else the only one.
        tags: Defaults to `serve`.
        inputs: Tensors to feed, as `"x:0"` or `"x"`; for Keras, layers. They may cut the graph anywhere.
        outputs: Tensors to return.
        trainable: Shell-style patterns for the original names of weights to make parameters.
        frozen: The same, for weights to make buffers.
        optimize: Make the model faster, for inference only: `train()` then raises.
    """
    with local_model(path) as local:
        program = translate(local, signature, tags, inputs, outputs, trainable, frozen, optimize)
        with refusing_misfits(local):
            return instantiate(write_source(program))


@room_for_nesting()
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
    optimize: bool = False,
    force: bool = False,
) -> dict[str, Any]:
    """Write the source that `load` runs, with its weights, to the folder `out`. Return the manifest.

    The folder needs no tensorferry: in it, `import model; model.load()` gives the module. `force` allows a folder that
    is not empty, and replaces only the files that a conversion writes. The other options are those of `load`.
    """
    refuse_filled_folder(Path(out), force=force)
    with local_model(path) as local:
        program = translate(local, signature, tags, inputs, outputs, trainable, frozen, optimize)
        with refusing_misfits(local):
            source = write_source(program)
            description = manifest(program, source)
            with new_folder(out, entry="model.py", force=force) as folder:
                write_folder(folder, source, description)
    return description


@room_for_nesting()
def translate(
    path: PathLike,
    signature: str | None = None,
    tags: Names = None,
    inputs: Names = None,
    outputs: Names = None,
    trainable: Names = None,
    frozen: Names = None,
    optimize: bool = False,
) -> Program:
    """`path` is local. The program reads its weights from there, when they are asked for."""
    if optimize and trainable:
        raise TensorferryError("An optimized model cannot train. Leave out --optimize or --trainable.")
    selection = Selection(signature, tags, _listed(inputs), _listed(outputs))
    program = read_program(path, selection, TrainableChoice(_listed(trainable) or (), _listed(frozen) or ()))
    with refusing_misfits(path):
        improve(program)
        if optimize:
            optimizations.optimize(program)
    return program


def _listed(names: Names) -> list[str] | None:
    return None if names is None else [names] if isinstance(names, str) else list(names)
