import gc
import os
import random
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings

from tensorferry.cli import main

pytest_plugins = ["support.needs", "support.shortcuts", "support.strictness"]

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# On some processors TensorFlow would switch to oneDNN's kernels, which give other results and abort on some ops.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
# The tensors are tiny and the tests run side by side, so more threads would only spin.
for library in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"):
    os.environ.setdefault(library, "1")
os.environ["TENSORFERRY_VERIFY_PASSES"] = "1"
# A forked rank or worker would abort if it collected an earlier test's TensorFlow functions.
os.register_at_fork(after_in_child=gc.freeze)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def seed_global_generators():
    """Keras's initializers draw their seeds from Python's generator."""
    import numpy as np
    import torch

    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    seed_global_generators()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing TensorFlow and torch makes millions of lasting objects, which the garbage collector need not visit."""
    gc.disable()
    try:
        seed_global_generators()
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def _collect_once():
    """What outlives its test file, such as TensorFlow's caches, is spared every later collection."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _cache_of_its_own(tmp_path_factory):
    """So that no test reads or fills the user's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        # Code that torch's compiler kept for another vector width gives wrong numbers.
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        yield


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(capsys):
    """Run `tensorferry ARGUMENTS...` in this process. An exception that would be a traceback fails the test."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return CommandResult(stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def digits_model():
    """The small trained SavedModel that the examples use."""
    return Path(__file__).resolve().parents[1] / "examples/digits/saved_model"
