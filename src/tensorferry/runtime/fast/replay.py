"""Replay a repeated call of a model from a recording, without the Python of its modules."""

import contextlib
import functools
import inspect
import sys
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tensorferry.runtime.cpu.observers import is_plain_memory, is_unobserved
from tensorferry.runtime.fast.chains import with_chains
from tensorferry.runtime.fast.edits import ConvertedCode, ModelSnapshot, is_source_unedited
from tensorferry.runtime.fast.recorder import CallRecorder, Unrecordable
from tensorferry.runtime.fast.repeated_calls import TENSOR_GUARDS

_MOST_RECORDINGS = 16
_LONGEST_REST = 256


def replayed(digest: str) -> Callable[[Any], Any]:
    """Decorate a model whose `forward` has no effects. That is known only of the source that has this digest."""

    def decorate(model_class: Any) -> Any:
        forward = model_class.forward

        @functools.wraps(forward)
        def replaying(self: Any, *args: Any, **kwargs: Any) -> Any:
            inputs = (*args, *kwargs.values())
            if not _can_replay(inputs):
                return forward(self, *args, **kwargs)
            if (replayer := getattr(self, "_replayer", None)) is None:
                replayer = self._replayer = Replayer(code)
            return replayer.call(self, inputs, tuple(kwargs), lambda: forward(self, *args, **kwargs))

        if TENSOR_GUARDS and is_source_unedited(model_class, digest):
            model_class.forward = replaying
            code = ConvertedCode(model_class, inspect.unwrap(forward).__globals__)
        return model_class

    return decorate


def _can_replay(inputs: Sequence[Any]) -> bool:
    if not is_unobserved() or torch._C._len_torch_function_stack():
        return False
    # A debugger's breakpoints are in the Python.
    monitoring: Any = getattr(sys, "monitoring", None)
    if sys.gettrace() or (monitoring and monitoring.get_tool(monitoring.DEBUGGER_ID)):
        return False
    return all(type(x) is Tensor and is_plain_memory(x, x.dtype) and not x.requires_grad for x in inputs)


class Recording:
    def __init__(self, recorder: CallRecorder, weights: Sequence[Tensor], result: Any) -> None:
        returned: list[int] = []
        self._result = recorder.getter(result, returned)
        self.steps = with_chains(recorder.steps, recorder.forms, returned)
        last_uses = {slot: turn for turn, step in enumerate(self.steps) for slot in (*step.reads, *step.writes)}
        self._spent: list[list[int]] = [[] for _ in self.steps]
        for slot in last_uses.keys() - returned:
            self._spent[last_uses[slot]].append(slot)
        self._weights, self._slots = weights, len(recorder.forms)

    def replay(self, inputs: Sequence[Tensor]) -> Any:
        """None if the numbers take the call another way. It has then changed nothing."""
        tensors: list[Any] = [*inputs, *self._weights]
        tensors += [None] * (self._slots - len(tensors))
        # The model's own code raises any error again, with its explanation and its lines.
        with contextlib.suppress(Exception):
            for step, spent in zip(self.steps, self._spent, strict=True):
                if not step.run(tensors):
                    return None
                for slot in spent:
                    tensors[slot] = None
            return self._result(tensors)
        return None


class Replayer:
    """Records the third call with inputs of one form, and drops all recordings when the model changes."""

    def __init__(self, code: ConvertedCode) -> None:
        self.recordings: dict[Any, tuple[ModelSnapshot, Recording | None]] = {}
        self._code, self._recent = code, deque[Any](maxlen=8)
        self._rest = self._next_rest = 0

    def call(self, model: nn.Module, inputs: Sequence[Tensor], names: Any, forward: Callable[[], Any]) -> Any:
        settings = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()
        forms = [(x.shape, x.stride(), x.dtype, x.is_inference()) for x in inputs]
        key = (names, torch.get_num_threads(), *settings, *forms)
        if (known := self.recordings.get(key)) is None:
            is_due = self._rest == 0 and tuple(self._recent).count(key) >= 2
            self._recent.append(key)
            self._rest = max(self._rest - 1, 0)
            return self._record(model, inputs, key, forward) if is_due else forward()
        snapshot, recording = known
        if not snapshot.holds_for(model):
            self._start_over()
        elif recording and (result := recording.replay(inputs)) is not None:
            return result
        else:
            self.recordings[key] = snapshot, None
        return forward()

    def _record(self, model: nn.Module, inputs: Sequence[Tensor], key: Any, forward: Callable[[], Any]) -> Any:
        if len(self.recordings) >= _MOST_RECORDINGS:
            self._start_over()
        weights = [*model.parameters(), *model.buffers()]
        if not all(type(each) in (Tensor, nn.Parameter) and _is_fixed_memory(each) for each in weights):
            self._start_over()
            return forward()
        snapshot, recording = ModelSnapshot(model, weights, self._code), None
        if self._code.is_all_that_runs_in(model):
            recorder, random_state = CallRecorder([*inputs, *weights]), torch.get_rng_state()
            result = recorder.record(forward)
            # A replay that is given up half-way would have drawn random numbers.
            if recorder.is_whole and torch.equal(random_state, torch.get_rng_state()):
                with contextlib.suppress(Unrecordable):
                    recording = Recording(recorder, weights, result)
        else:
            result = forward()
        self.recordings[key] = snapshot, recording
        return result

    def _start_over(self) -> None:
        """Each time it waits longer, so that a model that keeps changing spends little on recordings."""
        self.recordings.clear()
        self._recent.clear()
        self._rest, self._next_rest = self._next_rest, min(2 * self._next_rest + 1, _LONGEST_REST)


def _is_fixed_memory(weight: Tensor) -> bool:
    return not weight.requires_grad and is_plain_memory(weight.detach(), weight.dtype)
