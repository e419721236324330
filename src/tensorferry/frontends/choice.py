"""Hand a model to the front end that reads it. Each is imported only when it is needed."""

import importlib
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorferry.errors import TensorferryError
from tensorferry.formats.frameworks import Found, find_framework
from tensorferry.formats.model_files import open_model
from tensorferry.formats.remote import local_model
from tensorferry.formats.remote_urls import Url, locate
from tensorferry.graph.ir import Program
from tensorferry.graph.trainable import TrainableChoice


class Selection(NamedTuple):
    """Which part of a model is wanted."""

    signature: str | None = None
    tags: Sequence[str] | str | None = None
    inputs: list[str] | None = None
    outputs: list[str] | None = None


def read_program(path: str | os.PathLike[str], selection: Selection, choice: TrainableChoice) -> Program:
    found = find_framework(path)
    model, options = _arguments(found, selection)
    program: Program = _module(found, "reader").read_program(model, **options, choice=choice)
    return program


def describe_model(path: str | os.PathLike[str], selection: Selection) -> dict[str, Any]:
    with local_model(path) as local:
        found = find_framework(local)
        model, options = _arguments(found, selection)
        report: dict[str, Any] = _module(found, "inspection").describe_model(model, **options)
    if isinstance(url := locate(path), Url):
        for key in ("file", "refusal"):
            report[key] = report[key] and report[key].replace(str(local), url)
    return report


def _module(found: Found, name: str) -> Any:
    return importlib.import_module(f"{__package__}.{found.framework.lower()}.{name}")


def _arguments(found: Found, selection: Selection) -> tuple[Any, dict[str, Any]]:
    if found.framework == "TensorFlow":
        return open_model(found.path), selection._asdict()
    for option in ("signature", "tags"):
        if getattr(selection, option) is not None:
            raise TensorferryError(
                f"{found.path}: {found.framework} models have no {option}. Leave out --{option} ({option}=)."
            )
    return found.path, {"inputs": selection.inputs, "outputs": selection.outputs}
