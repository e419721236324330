"""Run a SavedModel or a graph in a TensorFlow session."""

from __future__ import annotations

import re
from contextlib import contextmanager
from typing import Any, Iterator  # noqa: UP035 - Python 3.8

import tensorflow as tf  # type: ignore[import-untyped]

from .runner import Arrays, Receive, Run, Runner
from .tensorflow_graphs import drop_unused_functions, expose
from .tensorflow_sessions import open_session, read_meta_graph
from .tensorflow_taps import Taps


class TensorFlowRunner(Runner):
    version = tf.__version__

    @contextmanager
    def plain(self) -> Iterator[Run]:
        job = self.job
        self._meta_graph = read_meta_graph(job)
        is_edited = expose(self._meta_graph.graph_def, [*job["inputs"].values(), *job["outputs"].values()])
        if is_edited:
            self.notes.append("TensorFlow ran the model with its calls inlined, as it is cut inside a function.")
        with self._session(job["outputs"], is_edited=is_edited) as run:
            yield run

    @contextmanager
    def tapped(self, receive: Receive) -> Iterator[Run]:
        taps = Taps(self._meta_graph.graph_def, self.job["tensors"], receive)
        self.ops = taps.ops
        drop_unused_functions(self._meta_graph.graph_def)
        fetches = {name: taps.renamed.get(tensor, tensor) for name, tensor in self.job["outputs"].items()}
        with self._session(fetches, is_edited=True) as run:
            yield run

    def explain(self, error: Exception) -> str:
        """Without the stack traces around it."""
        while isinstance(error.__context__, tf.errors.OpError):
            error = error.__context__
        text = re.sub(r"\{\{function_node [^}]*\}\}|\{\{|\}\}|\[\[|\]\]", "", str(getattr(error, "message", error)))
        return f"{type(error).__name__}: {text}"

    @contextmanager
    def _session(self, fetches: dict[str, str], *, is_edited: bool) -> Iterator[Run]:
        def run(inputs: Arrays, seconds: float | None) -> Any:
            feeds = {self.job["inputs"][name]: array for name, array in inputs.items()}
            return session.run(fetches, feeds, tf.compat.v1.RunOptions(timeout_in_ms=int(1000 * (seconds or 0))))

        with open_session(self.job, self._meta_graph, list(fetches.values()), is_edited=is_edited) as session:
            yield run


RUNNER = TensorFlowRunner
