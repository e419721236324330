"""Write down the kernels and torch functions that one call of a model runs."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from types import EllipsisType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from tensorferry.runtime.fast.compiled_kernels import CompiledKernel
from tensorferry.runtime.fast.elementwise_kernels import elementwise_kernel
from tensorferry.runtime.fast.kernel_calls import ACTIVE_RECORDER, KernelChoice
from tensorferry.runtime.fast.repeated_calls import tensor_guard

_MOST_RECORDED_STEPS = 20_000
_LITERAL_TYPES = (type(None), EllipsisType, int, float, complex, str, torch.Size, torch.dtype, torch.device)
# A replay checks each tensor's sizes, strides, dtype and device, so it need not ask these again.
_QUESTIONS_OF_FORM = {
    *("shape", "size", "dim", "ndim", "numel", "__len__", "stride", "is_contiguous", "layout", "is_nested", "is_neg"),
    *("dtype", "is_floating_point", "is_complex", "element_size", "itemsize", "result_type", "promote_types"),
    *("device", "is_cpu", "is_cuda", "is_meta", "requires_grad"),
}
# Unlike a function that works in place, these leave a tensor as it is when they return it.
_IDLE_FUNCTIONS = ("contiguous", "to", "flatten")

# The tensors of a call have numbers, which are their slots in one list. A getter makes an argument from that list.
SlotGetter = Callable[[list[Any]], Any]


class RecordedStep(NamedTuple):
    call: SlotGetter
    reads: Sequence[int]
    writes: range
    is_as_recorded: Callable[..., bool]  # of the results
    kernel: CompiledKernel | None = None  # does the same work, on the tensors of `reads`
    shares_memory: bool = False  # the result has all the memory of the first of `reads`

    def run(self, tensors: list[Any]) -> bool:
        result = self.call(tensors)
        if type(result) is Tensor:
            tensors[self.writes.start] = result
        elif self.writes:
            tensors[self.writes.start : self.writes.stop] = result
            return self.is_as_recorded(*result)
        return self.is_as_recorded(result)


class Unrecordable(Exception):
    pass


class CallRecorder(TorchFunctionMode):
    """`given` are the inputs and the weights. The call runs as ever, even where it cannot be written down."""

    def __init__(self, given: Sequence[Tensor]) -> None:
        super().__init__()
        self.steps: list[RecordedStep] = []
        self.forms: list[tuple[torch.Size, tuple[int, ...]]] = []  # the sizes and strides of each slot
        self.is_whole = len(set(map(id, given))) == len(given)
        self._slots: Any = WeakIdKeyDictionary()
        self._given = self._number(given)

    def record(self, call: Callable[[], Any]) -> Any:
        token = ACTIVE_RECORDER.set(self)
        try:
            with self:
                return call()
        finally:
            ACTIVE_RECORDER.reset(token)

    def getter(self, item: Any, reads: list[int]) -> SlotGetter:
        kind = type(item)
        if isinstance(item, Tensor) and item in self._slots:
            reads.append(self._slots[item])
            return itemgetter(reads[-1])
        if isinstance(item, (*_LITERAL_TYPES, torch.layout, torch.memory_format)):
            return lambda tensors: item
        if kind is dict:
            named = [(name, self.getter(each, reads)) for name, each in item.items()]
            return lambda tensors: {name: get(tensors) for name, get in named}
        if kind is slice:
            bounds = self.getter([item.start, item.stop, item.step], reads)
            return lambda tensors: slice(*bounds(tensors))
        if kind in (tuple, list):
            getters = [self.getter(each, reads) for each in item]
            return lambda tensors: kind([get(tensors) for get in getters])
        raise Unrecordable

    def run_kernel(self, choose: KernelChoice, x: Tensor, residual: Tensor | None) -> Tensor | None:
        with torch._C.DisableTorchFunction():
            kernel = choose(x, residual)
        if kernel is None:
            return None
        if isinstance(kernel, CompiledKernel):
            x, residual = kernel.in_layout(x, residual)
        with torch._C.DisableTorchFunction():
            result = kernel(x, residual)
            self._note(kernel, (x, residual), {}, result)
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = _name_of_function(func)
        if name not in _QUESTIONS_OF_FORM and not (name in _IDLE_FUNCTIONS and args and result is args[0]):
            self._note(func, args, kwargs or {}, result)
        return result

    def _note(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        self.is_whole = self.is_whole and len(self.steps) < _MOST_RECORDED_STEPS
        try:
            if self.is_whole:
                self.steps.append(self._step(function, args, kwargs, result))
        except Unrecordable:
            self.is_whole = False

    def _step(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> RecordedStep:
        reads: list[int] = []
        name, call = _name_of_function(function), self._call(function, list(args), kwargs, reads)
        if type(result) is bool or name == "__setitem__":
            return RecordedStep(call, reads, range(0), lambda answer: answer is result)
        results = result if isinstance(result, tuple | list) else (result,)
        if not results or not all(type(each) is Tensor and each.layout is torch.strided for each in results):
            raise Unrecordable
        step = RecordedStep(call, reads, self._number(results), tensor_guard(results))
        if isinstance(function, CompiledKernel):
            return step._replace(kernel=function)
        # A compiled kernel takes a tensor's address as if to write, which would count as a change of a weight.
        if not (type(result) is Tensor and args and type(args[0]) is Tensor) or min(reads) in self._given:
            return step
        if found := elementwise_kernel(name, args, kwargs, result):
            kernel, is_swapped = found
            reads = reads[::-1] if is_swapped else reads
            return step._replace(kernel=kernel, reads=reads, shares_memory=result is args[0])
        is_view = len(reads) == 1 and result is not args[0]
        return step._replace(shares_memory=is_view and _whole_memory(result) == _whole_memory(args[0]))

    def _call(self, function: Any, args: list[Any], kwargs: dict[str, Any], reads: list[int]) -> SlotGetter:
        arguments, keywords = self.getter(args, reads), self.getter(kwargs, reads)
        count = len(reads)
        if not 1 <= count <= min(len(args), 2) or not all(isinstance(each, Tensor) for each in args[:count]):
            return lambda tensors: function(*arguments(tensors), **keywords(tensors))
        # Most calls take a tensor or two, and then literals, which need not be made again.
        first, last, literals, named = reads[0], reads[-1], self.getter(args[count:], [])([]), keywords([])
        if count == 1:
            return lambda tensors: function(tensors[first], *literals, **named)
        return lambda tensors: function(tensors[first], tensors[last], *literals, **named)

    def _number(self, tensors: Sequence[Tensor]) -> range:
        slots = range(len(self.forms), len(self.forms) + len(tensors))
        for slot, tensor in zip(slots, tensors, strict=True):
            self._slots[tensor] = slot
            self.forms.append((tensor.shape, tensor.stride()))
        return slots


def _name_of_function(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name == "__get__" else name


def _whole_memory(x: Tensor) -> tuple[Any, ...]:
    return x.untyped_storage()._cdata, x.storage_offset(), x.numel(), x.dtype, x.is_neg()
