"""Read a folder's job.json and inputs.zip, and write its recording.zip, or else its failure.json."""

from __future__ import annotations

import importlib
import json
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import array_store
from .runner import Arrays, RefusalError, Runner

MOST_BYTES = 4 * 2**30
MOST_ITERATIONS = 1000
_LONGEST_MESSAGE = 600


class Recorder:
    def __init__(self, runner: Runner, given: zipfile.ZipFile, store: array_store.StoreWriter) -> None:
        self.stage = "load"
        self._runner, self._job, self._given, self._store = runner, runner.job, given, store

    def record(self) -> dict[str, Any]:
        runner, job = self._runner, self._job
        with runner.plain() as run:
            self.stage, start = "run", time.monotonic()
            runs = [
                {"inputs": self._add(inputs), "outputs": self._add(run(inputs, None))}
                for inputs in map(self._read, job["runs"])
            ]
            seconds, contrasts = 5 + 10 * (time.monotonic() - start), []
            for inputs in map(self._read, job["contrasts"]):
                with suppress(Exception):  # The model is free to reject other inputs, or to loop on them for ever.
                    contrasts.append(self._add(run(inputs, seconds)))
        try:
            traces = self._trace()
        except Exception as error:  # The outputs stand, whatever became of the edited model.
            runner.notes.append(f"{job['runtime']} could not give its intermediate tensors: {self.message(error)}")
            runner.ops, traces = {}, [{"outputs": run["outputs"], "tensors": {}, "counts": {}} for run in runs]
        return {
            **job["header"],
            job["package"]: runner.version,
            "runs": [{**run, "trace": traces[number]} for number, run in enumerate(runs)],
            "contrasts": contrasts,
            "ops": runner.ops,
            "notes": list(dict.fromkeys(runner.notes)),
        }

    def message(self, error: Exception) -> str:
        return " ".join(self._runner.explain(error).split())[:_LONGEST_MESSAGE]

    def _read(self, keys: dict[str, str]) -> Arrays:
        return {name: array_store.read(self._given, key) for name, key in keys.items()}

    def _add(self, arrays: Arrays) -> dict[str, str]:
        return {name: self._store.add(array) for name, array in arrays.items()}

    def _trace(self) -> list[dict[str, Any]]:
        tensors: dict[str, list[str]] = {}
        counts: dict[str, int] = {}
        notes = self._runner.notes

        def receive(tensor: str, value: Any) -> None:
            counts[tensor] = counts.get(tensor, 0) + 1
            if counts[tensor] > MOST_ITERATIONS:
                notes.append(f"Only the first {MOST_ITERATIONS:,} iterations of a loop are compared op by op.")
            elif self._store.size > MOST_BYTES:
                notes.append(f"Only the first {MOST_BYTES >> 30} GiB of tensors are compared. Use smaller inputs.")
            else:
                tensors.setdefault(tensor, []).append(self._store.add(value))

        traces = []
        with self._runner.tapped(receive) as run:
            for inputs in map(self._read, self._job["runs"]):
                tensors.clear()
                counts.clear()
                outputs = self._add(run(inputs, None))
                traces.append({"outputs": outputs, "tensors": dict(tensors), "counts": dict(counts)})
        return traces


def main(scratch: str) -> None:
    folder = Path(scratch)
    job = json.loads((folder / "job.json").read_text("utf-8"))
    runner = importlib.import_module(f".{job['package']}_runner", __package__).RUNNER(job)
    with zipfile.ZipFile(folder / "inputs.zip") as given, zipfile.ZipFile(folder / "recording.zip", "w") as archive:
        store = array_store.StoreWriter(archive)
        recorder = Recorder(runner, given, store)
        try:
            store.finish(recorder.record())
            return
        except RefusalError as error:
            failure = {"stage": "refusal", "message": str(error)}
        except Exception as error:
            failure = {"stage": recorder.stage, "message": recorder.message(error)}
    (folder / "failure.json").write_text(json.dumps(failure), "utf-8")
