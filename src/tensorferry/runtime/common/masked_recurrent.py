"""torch's recurrent layers on sequences with a mask, or with lengths."""

from typing import Any

import torch
from torch import Tensor, nn

from tensorferry.runtime.common.checks import check
from tensorferry.runtime.common.guarded_kernels import is_readable


def run_masked(
    layer: nn.RNNBase, x: Tensor, mask: Tensor, state: Any = None, hold: bool = False, with_cell: bool = False
) -> tuple[Tensor, ...]:
    """Run a layer on the steps that `mask` keeps, wherever they are. The other steps leave the state alone.

    Their output is zero, or with `hold` the latest output. Return the outputs, the last state, and with `with_cell`
    an LSTM's last cell state.
    """
    # Elsewhere, looking at the mask would wait for the device.
    if not (is_readable(mask) and mask.is_cpu and mask.all()) or mask.shape != x.shape[:2]:
        return _run_on_kept_steps(layer, x, mask, state, hold, with_cell)
    # In time-major memory, the inputs of all steps take one matrix product.
    outputs, last = layer(x.transpose(0, 1).contiguous().transpose(0, 1) if layer.batch_first else x, state)
    ends = last if isinstance(last, tuple) else (last,)
    return outputs.contiguous(), *(end[0] for end in ends[: 1 + with_cell])


def _run_on_kept_steps(
    layer: nn.RNNBase, x: Tensor, mask: Tensor, state: Any, hold: bool, with_cell: bool
) -> tuple[Tensor, ...]:
    if not layer.batch_first:
        x, mask = x.transpose(0, 1), mask.transpose(0, 1)
    mask = mask.expand(x.shape[:2])
    kept_first = _steps_at(torch.where(mask[..., None], x, 0), torch.argsort(~mask, dim=1, stable=True))
    counts = mask.cumsum(1)
    lengths = counts[:, -1]
    if with_cell:
        packed = nn.utils.rnn.pack_padded_sequence(kept_first, lengths.clamp(min=1).cpu(), True, enforce_sorted=False)
        packed, last = layer(packed, state)
        steps, _ = nn.utils.rnn.pad_packed_sequence(packed, batch_first=True)
    elif layer.batch_first:
        steps, last = layer(kept_first, state)
    else:
        steps, last = layer(kept_first.transpose(0, 1), state)
        steps = steps.transpose(0, 1)
    latest = _steps_at(steps, (counts - 1).clamp(min=0))
    outputs = torch.where((counts > 0 if hold else mask)[..., None], latest, 0)
    ends = [latest[:, -1], last[1][0]] if with_cell else [latest[:, -1]]
    starts = [0, 0] if state is None else [part[0] for part in (state if isinstance(state, tuple) else [state])]
    finals = [torch.where(lengths[:, None] > 0, end, start) for end, start in zip(ends, starts, strict=False)]
    return (outputs if layer.batch_first else outputs.transpose(0, 1)).contiguous(), *finals


def _steps_at(x: Tensor, places: Tensor) -> Tensor:
    """From each sequence, in time-major memory. The backward pass of plain indexing takes several times as long."""
    count = x.shape[0]
    rows = places.T * count + torch.arange(count, device=x.device)
    return x.transpose(0, 1).flatten(0, 1).index_select(0, rows.flatten()).view(*rows.shape, x.shape[2]).transpose(0, 1)


def checked_lengths(lengths: Tensor, x: Tensor) -> Tensor:
    if lengths.shape != x.shape[1:2]:
        raise ValueError(f"{x.shape[1]} sequences cannot have lengths of shape {tuple(lengths.shape)}")
    check(((lengths >= 0) & (lengths <= x.shape[0])).all(), "a length is negative, or longer than its sequence")
    return lengths


def run_packed(layer: nn.RNNBase, x: Tensor, lengths: Tensor, state: Any = None) -> tuple[Tensor, ...]:
    """Run torch's layer on the first `lengths[i]` steps of sequence i. Return the outputs, and each last state."""
    is_filled = (checked_lengths(lengths, x) > 0)[:, None]
    packed = nn.utils.rnn.pack_padded_sequence(x, lengths.clamp(min=1).cpu(), enforce_sorted=False)
    packed, last = layer(packed, state)
    outputs, _ = nn.utils.rnn.pad_packed_sequence(packed, total_length=x.shape[0])
    return tuple(torch.where(is_filled, part, 0) for part in (outputs, *(last if isinstance(last, tuple) else [last])))
