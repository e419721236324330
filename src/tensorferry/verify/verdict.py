"""Whether the converted model agrees with a recording of the original."""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from tensorferry.errors import TensorferryError
from tensorferry.verify.diagnosis import Diagnosis, Fault, label
from tensorferry.verify.difference import EXACT, Difference, Limits, as_value, compare, dtype_of, limits_for
from tensorferry.verify.passes import EndlessLoopError, Passes
from tensorferry.verify.port import Port
from tensorferry.verify.recording import Recording

Answer = Literal["agree", "differ", "unknown"]
Cause = Literal["op", "control_flow", "rounding", "random", "unlocated"]
_STATUS: dict[Answer, int] = {"agree": 0, "differ": 1, "unknown": 2}


@dataclass(frozen=True)
class Output:
    """The worst of the runs. `difference` is None if the converted model failed."""

    name: str
    dtype: str
    shape: list[int]
    difference: Difference | None
    limits: Limits

    def is_within(self, limit: float) -> bool:
        return self.difference is not None and self.difference.error <= limit


@dataclass
class Verdict:
    port: Port
    recording: Recording
    diagnosis: Diagnosis
    outputs: list[Output]
    failure: str | None  # what the converted model raised
    answer: Answer = "agree"
    cause: Cause | None = None
    fault: Fault | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def status(self) -> int:
        return _STATUS[self.answer]


def judge(port: Port, recording: Recording, tolerance: float | None = None) -> Verdict:
    """A `tolerance` replaces the limits on float outputs, and is then all that counts."""
    passes = Passes(port, recording)
    diagnosis = Diagnosis(passes)
    results, failure = _run_plainly(passes, diagnosis)
    limits = limits_for(recording.dtypes())
    if tolerance is not None:
        limits = limits._replace(output=tolerance, accumulated=tolerance)
    outputs = [_output(declared["name"], recording, results, limits) for declared in port.manifest["outputs"]]
    verdict = Verdict(port, recording, diagnosis, outputs, failure, warnings=_doubts(recording))
    if all(output.is_within(output.limits.output) for output in outputs):
        _judge_close_outputs(verdict, is_strict=tolerance is None)
    else:
        _judge_distant_outputs(verdict)
    return verdict


def _run_plainly(passes: Passes, diagnosis: Diagnosis) -> tuple[list[dict[str, Any]], str | None]:
    if isinstance(diagnosis.accumulated.failure, EndlessLoopError):
        return [], str(diagnosis.accumulated.failure)
    try:
        return passes.plain(), None
    except TensorferryError:
        raise
    except Exception as error:
        return [], f"{type(error).__name__}: {error}"


def _output(name: str, recording: Recording, results: list[dict[str, Any]], limits: Limits) -> Output:
    theirs = [as_value(recording.array(run.outputs[name])) for run in recording.runs]
    differences = [
        compare(result[name], expected, recording.runtime.name)
        if name in result
        else Difference(float("inf"), "it is not returned")
        for result, expected in zip(results, theirs, strict=False)
    ]
    dtype = dtype_of(theirs[0])
    is_exact = limits_for([dtype]) == EXACT
    return Output(name, dtype, list(theirs[0].shape), max(differences, default=None), EXACT if is_exact else limits)


def _judge_close_outputs(verdict: Verdict, *, is_strict: bool) -> None:
    diagnosis = verdict.diagnosis
    if is_strict and diagnosis.has_hidden_fault():
        verdict.answer, verdict.cause = "differ", "op"
        verdict.fault = diagnosis.first_fault() or diagnosis.fault_of(next(iter(diagnosis.suspects)))
    elif suspects := [step for step in diagnosis.suspects if step.kind != "output"]:
        fault = diagnosis.fault_of(suspects[0])
        place = f" on line {fault.step.line}" if fault.step.line else ""
        verdict.warnings.append(
            f"The outputs agree, but {label(fault.nodes)}{place} does not: {fault.detail}. "
            "Either later code makes up for it, or these inputs hide a fault; try others."
        )


def _judge_distant_outputs(verdict: Verdict) -> None:
    diagnosis = verdict.diagnosis
    verdict.answer, verdict.fault = "differ", diagnosis.first_fault()
    probed_errors = [reading.error for step, reading in diagnosis.accumulated.worst.items() if step.kind == "output"]
    if _draws_at_random(diagnosis) and not verdict.failure and not _is_checked_op(verdict.fault):
        verdict.answer, verdict.cause, verdict.fault = "unknown", "random", None
    elif verdict.fault is not None and diagnosis.follows_other_path(verdict.fault):
        verdict.cause, verdict.fault = "control_flow", None
    elif _is_checked_op(verdict.fault):
        verdict.cause = "op"
    elif verdict.fault is not None or verdict.failure or diagnosis.isolated.failure or not any(probed_errors):
        verdict.cause, verdict.fault = "unlocated", None
    else:
        verdict.cause = "rounding"
        if all(output.is_within(output.limits.accumulated) for output in verdict.outputs):
            verdict.answer = "agree"


def _draws_at_random(diagnosis: Diagnosis) -> bool:
    is_traced = any(step.kind == "call" for step in diagnosis.isolated.worst)
    return bool(diagnosis.accumulated.drawn) or (not is_traced and any(step.is_random for step in diagnosis.steps))


def _is_checked_op(fault: Fault | None) -> bool:
    return fault is not None and not (fault.step.kind == "output" and fault.unchecked)


def _doubts(recording: Recording) -> list[str]:
    """Reasons why agreement on these inputs would say little."""
    runs = [{name: as_value(array) for name, array in recording.arrays(run.outputs).items()} for run in recording.runs]
    doubts = []
    for name in runs[0]:
        values = [run[name] for run in runs]
        if all(0 in value.shape for value in values):
            doubts.append(f"Output {name!r} is empty for these inputs, so only its shape is checked.")
        elif all(isinstance(value, torch.Tensor) and _is_non_finite(value) for value in values):
            doubts.append(f"Output {name!r} is all NaN or infinite in the original, so its check proves little.")
    others = [*(run.outputs for run in recording.runs[1:]), *recording.contrasts]
    if others and all(
        compare(as_value(recording.array(keys[name])), value).error <= limits_for([dtype_of(value)]).op
        for keys in others
        for name, value in runs[0].items()
    ):
        doubts.append(
            f"The outputs ignore the inputs: {recording.runtime.name} gives the same for quite different ones, so "
            "comparing them proves nothing. Use trained weights, and real inputs with --data."
        )
    return doubts


def _is_non_finite(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and not tensor.double().isfinite().any()
