"""`model.py`, put together."""

import re
from dataclasses import dataclass

from tensorferry.emit.classes import write_class
from tensorferry.emit.code import Span, Writer
from tensorferry.emit.expressions import Functions, import_statement
from tensorferry.emit.gradients import write_gradient_classes
from tensorferry.emit.helper_file import helper_source
from tensorferry.emit.members import Members
from tensorferry.emit.variables import size_names
from tensorferry.ir.graph import Node, Program, Target
from tensorferry.passes.structure.modules import Structure
from tensorferry.passes.structure.recovery import recover_structure
from tensorferry.runtime.fast.edits import BLANK_DIGEST, source_digest
from tensorferry.runtime.fast.replay import replayed

_DOCSTRING = '"""A PyTorch port, written by tensorferry and yours to edit. `load()` returns it with its weights."""'
_HELPER_IMPORT = """
HERE = Path(__file__).resolve().parent
ops = run_path(str(HERE / "ops.py"), run_name=f"{__name__}.ops")["as_module"]()

"""
_LOAD = '''\
def load() -> Model:
    """The model with its weights, in eval mode."""
    with torch.device("meta"):
        model = Model()
    return model.adopt(load_file(HERE / "weights.safetensors"))'''


@dataclass(frozen=True)
class Source:
    text: str
    structure: Structure
    members: Members
    spans: dict[Node, Span]  # for the nodes of the classes
    helpers: set[str]
    # The user's functions that the text names but cannot import.
    unimportable: dict[str, Target]


def write_source(program: Program) -> Source:
    structure = recover_structure(program)
    members = Members(structure, size_names(program.graph))
    functions, body = Functions(attributes.class_name for attributes in members.classes.values()), Writer()
    for attributes in members.classes.values():
        write_class(body, attributes, functions, program)
        body.line()
        body.line()
    write_gradient_classes(body, functions)
    own = {name: (target, import_statement(target, name)) for target, name in functions.users_own.items()}
    whole = Writer()
    whole.lines = _head("\n".join(body.lines), sorted(line for _, line in own.values() if line)).split("\n")
    whole.extend(body)
    return Source(
        text=_with_digest("\n".join([*whole.lines, _LOAD]) + "\n", functions.helpers),
        structure=structure,
        members=members,
        spans={span.tag: span for span in whole.spans},
        helpers=functions.helpers,
        unimportable={name: target for name, (target, statement) in own.items() if statement is None},
    )


def _with_digest(text: str, helpers: set[str]) -> str:
    if replayed.__name__ not in helpers:
        return text
    blank = f'\n@ops.{replayed.__name__}("{BLANK_DIGEST}")'
    return text.replace(blank, blank.replace(BLANK_DIGEST, source_digest([text, helper_source(helpers)])))


def _head(body: str, own_imports: list[str]) -> str:
    without_strings = re.sub(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""", "", body)
    used = set(re.findall(r"(?<![\w.])(math|np|F|nn|Tensor|Any)\b", without_strings))
    from_torch = ", ".join(name for name in ("Tensor", "nn") if name in used)
    lines = [
        _DOCSTRING,
        "",
        *["import math"] * ("math" in used),
        "from pathlib import Path",
        "from runpy import run_path",
        *["from typing import Any"] * ("Any" in used),
        "",
        *["import numpy as np"] * ("np" in used),
        "import torch",
        *["import torch.nn.functional as F"] * ("F" in used),
        "from safetensors.torch import load_file",
        *[f"from torch import {from_torch}"] * bool(from_torch),
        *(["", *own_imports] if own_imports else []),
    ]
    return "\n".join([*lines, _HELPER_IMPORT])
