"""Run a script that checks models through `tensorferry.load`, with `optimize=True`.

python scripts/check_optimized.py SCRIPT ARGUMENT...

A model that replays its calls is first recorded on other numbers. The script then sees the replay, which must also have
the bits of the first call.
"""

import contextlib
import runpy
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import tensorferry
from tensorferry import load


def load_optimized(*args: Any, **options: Any) -> Any:
    model = load(*args, **options, optimize=True)
    first = []

    def record(model: Any, args: Any, kwargs: Any) -> None:
        first[:] = [model.forward(*args, **kwargs)]
        for _ in range(3):
            with contextlib.suppress(Exception):  # Other numbers need not be valid.
                model.forward(*map(shifted, args), **{name: shifted(x) for name, x in kwargs.items()})

    def compare(model: Any, args: Any, result: Any) -> None:
        if hasattr(model, "_replayer") and any(recording for _, recording in model._replayer.recordings.values()):
            torch.testing.assert_close(result, first[0], rtol=0, atol=0, equal_nan=True)

    if type(model).forward.__code__.co_name == "replaying":
        model.register_forward_pre_hook(record, with_kwargs=True)
        model.register_forward_hook(compare)
    return model


def shifted(x: Any) -> Any:
    is_floats = isinstance(x, torch.Tensor) and x.is_floating_point() and x.element_size() > 1
    return torch.empty_like(x).copy_(x.roll(1)) if is_floats else x


if __name__ == "__main__":
    del sys.argv[0]
    sys.path.append(str(Path(sys.argv[0]).parent))
    with mock.patch.object(tensorferry, "load", load_optimized):
        runpy.run_path(sys.argv[0], run_name="__main__")
