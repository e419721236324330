"""A GRU whose steps all run in one compiled call. Torch has such a kernel on a CPU only for LSTMs."""

from typing import Any

import torch
from torch import Tensor, nn

from tensorferry.runtime.cpu.observers import is_plain_memory, is_unobserved
from tensorferry.runtime.fast.compiled_kernels import compiled_kernel
from tensorferry.runtime.fast.fast_layers import PreparedLayer
from tensorferry.runtime.fast.kernel_calls import run_fast_kernel
from tensorferry.runtime.fast.kernel_library import kernel_library
from tensorferry.runtime.fast.layer_work import Kernel, LayerWork
from tensorferry.runtime.fast.watched_weights import WatchedWeights


class PackedGRU(PreparedLayer, nn.GRU):
    """In its kernel's call, the first state takes the place of a residual."""

    def forward(self, input: Any, hx: Tensor | None = None) -> Any:
        states = run_fast_kernel(self.choose_kernel, input, hx)
        if states is None:
            return super().forward(input, hx)
        return states.transpose(0, int(self.batch_first)), states[-1:].clone()

    def choose_kernel(self, x: Tensor, start: Tensor | None) -> Kernel | None:
        is_simple = self.num_layers == 1 and not self.bidirectional
        if not (is_simple and is_unobserved() and is_plain_memory(x) and (start is None or is_plain_memory(start))):
            return None
        weights: Any = self.all_weights[0]
        trains = torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)
        return None if trains else self.ready_kernel(weights, x, start)

    def prepare(self, watched: WatchedWeights, x: Tensor, residual: Tensor | None) -> Kernel | None:
        (input_weight, weight, *biases), time = watched.weights, int(self.batch_first)
        input_bias, bias = biases or (None, None)
        library, width = kernel_library(torch.float32), self.hidden_size
        if not library or x.dim() != 3 or width < library.lanes or {w.dtype for w in watched.weights} != {x.dtype}:
            return None
        steps, batch, inputs = x.transpose(0, time).shape
        packed = watched.packed.setdefault("compiled", ({}, {}))
        works = [
            LayerWork(input_weight, input_bias, None, None, 1, (steps, batch, inputs), packed[0]),
            LayerWork(weight, bias, None, None, 1, (batch, width), packed[1]),
        ]
        has_start = residual is None or residual.shape == (1, batch, width)
        if not (has_start and all(work.fits() and len(work.weight) == 3 * width for work in works)):
            return None
        project, recall = map(compiled_kernel, works)
        assert project and recall

        def run(x: Tensor, start: Tensor | None) -> Tensor:
            start = x.new_zeros(batch, width) if start is None else start.contiguous()
            tensors = project(x.transpose(0, time), None), start, x.new_empty(batch, 3 * width)
            states = x.new_empty(steps, batch, width)
            addresses = [each.data_ptr() for each in (*tensors, states)]
            library.functions.run_gru(recall.layer, *addresses, steps, torch.get_num_threads())
            return states

        return run
