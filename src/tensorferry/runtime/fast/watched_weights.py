"""Notice every change of the weights that a kernel has packed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tensorferry.runtime.cpu.observers import is_plain_memory
from tensorferry.runtime.fast.layer_work import Kernel
from tensorferry.runtime.fast.repeated_calls import RepeatedCall

_MOST_SHAPES = 256


def is_private(weight: Tensor) -> bool:
    """Whether only this process's torch can write to the weight. NumPy or another process would do so unseen."""
    return bool(weight.untyped_storage().resizable()) and not weight.is_shared()  # type: ignore[no-untyped-call]


def _memory_of(weight: Any) -> Any:
    if type(weight) not in (nn.Parameter, Tensor) or weight.layout is not torch.strided:
        return None
    # `data_ptr` would count as a write.
    return torch._C._data_address(weight), weight.storage_offset(), weight.shape, weight.stride()  # type: ignore[attr-defined]


class WatchedWeights:
    """What has been made from some weights, which holds until one of them changes."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        # While a copy-on-write twin lives, any write moves a weight to another address, even one through `.data`.
        self._twins = [torch._lazy_clone(weight.detach()) for weight in weights]
        self._memory = list(map(_memory_of, weights))
        # Kernels get twins of their own, since some take the memory as if to write.
        self.weights = [torch._lazy_clone(twin) for twin in self._twins]
        self.packed: dict[str, Any] = {}
        self.kernels: dict[Any, Kernel | None] = {}
        self.latest: RepeatedCall | None = None
        self.last_kernel: Kernel | None = None

    def are(self, weights: Sequence[Tensor]) -> bool:
        return self._memory == list(map(_memory_of, weights))

    def keep(self, call: Any, kernel: Kernel | None) -> None:
        if len(self.kernels) >= _MOST_SHAPES:
            self.kernels.clear()
        self.kernels[call] = kernel


def watch_weights(weights: Sequence[Tensor]) -> WatchedWeights | None:
    is_plain = all(_memory_of(w) and is_plain_memory(w.detach(), w.dtype) and is_private(w) for w in weights)
    return WatchedWeights(weights) if is_plain else None
