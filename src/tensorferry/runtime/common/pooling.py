"""Pooling over one to three axes, channels first. `padding` is "same", or a (before, after) pair for each axis."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorferry.runtime.common.casts import widened
from tensorferry.runtime.common.devices import integers_on_cpu
from tensorferry.runtime.common.guarded_kernels import is_readable
from tensorferry.runtime.common.padding import Pairs, flat_padding, per_axis, same_padding


def below_all(x: Tensor) -> float:
    return -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min


def max_pool(x: Tensor, kernel: int | tuple[int, ...], stride: int | tuple[int, ...], padding: str | Pairs) -> Tensor:
    if isinstance(padding, str):
        padding = same_padding(x.shape[2:], kernel, stride)
    pool = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[x.dim() - 3]
    result: Tensor
    if is_readable(x) and x.is_floating_point() and (own := _own_pool_padding(x.shape[2:], kernel, stride, padding)):
        result = pool(x, kernel, stride, own[0], ceil_mode=own[1])
    else:
        result = pool(F.pad(integers_on_cpu(x), flat_padding(padding), value=below_all(x)), kernel, stride)
    return result.to(x.device)


def _own_pool_padding(
    sizes: Sequence[int], kernel: int | tuple[int, ...], stride: int | tuple[int, ...], padding: Pairs
) -> tuple[list[int], bool] | None:
    """The `padding` and `ceil_mode` with which torch's pool has the same windows, and needs no padded copy."""
    modes = {False, True}
    axes = zip(sizes, per_axis(kernel, len(sizes)), per_axis(stride, len(sizes)), padding, strict=True)
    for size, width, step, (before, after) in axes:
        spare = size + 2 * before - width
        last = (spare + after - before) // step
        if min(size - 1, spare, after, before, width - 2 * before) < 0 or last * step >= size + before:
            return None
        modes &= {mode for mode, count in ((False, spare // step), (True, -(-spare // step))) if count == last}
    return ([before for before, _ in padding], min(modes)) if modes else None


def max_pool_channels(x: Tensor, count: int) -> Tensor:
    """The largest of each run of `count` channels."""
    return torch.unflatten(x, 1, (-1, count)).amax(2)


def max_pool_with_positions(
    x: Tensor, kernel: tuple[int, ...], stride: tuple[int, ...], padding: str | Pairs, count_batch: bool
) -> tuple[Tensor, Tensor]:
    """Also where each maximum is in its flattened image, or in the whole batch, with the channels last."""
    if isinstance(padding, str):
        padding = same_padding(x.shape[2:], kernel, stride)
    batch, channels, height, width = x.shape
    padded = F.pad(x, flat_padding(padding), value=below_all(x))
    values, found = (y.to(x.device) for y in F.max_pool2d(integers_on_cpu(padded), kernel, stride, return_indices=True))
    # Padding wins only a tie, which belongs to the window's first real pixel.
    rows = (found // padded.shape[3] - padding[0][0]).clamp(min=0)
    columns = (found % padded.shape[3] - padding[1][0]).clamp(min=0)
    if count_batch:
        rows = rows + height * torch.arange(batch, device=x.device).reshape(-1, 1, 1, 1)
    return values, (rows * width + columns) * channels + torch.arange(channels, device=x.device).reshape(-1, 1, 1)


def avg_pool(x: Tensor, kernel: int | tuple[int, ...], stride: int | tuple[int, ...], padding: str | Pairs) -> Tensor:
    """Padding does not count towards an average."""
    if isinstance(padding, str):
        padding = same_padding(x.shape[2:], kernel, stride)
    pool = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[x.dim() - 3]
    wide = widened(x)
    inside = F.pad(wide.new_ones(1, 1, *x.shape[2:]), flat_padding(padding))
    return (pool(F.pad(wide, flat_padding(padding)), kernel, stride) / pool(inside, kernel, stride)).to(x.dtype)


def sliding_windows(
    x: Tensor, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int], padding: str | Pairs
) -> Tensor:
    """Shape (batch, channels, *positions, *kernel), with zeros as padding."""
    if isinstance(padding, str):
        padding = same_padding(x.shape[2:], kernel, stride, dilation)
    x = F.pad(x, flat_padding(padding))
    for dim, (width, step, gap) in enumerate(zip(kernel, stride, dilation, strict=True), 2):
        x = x.unfold(dim, (width - 1) * gap + 1, step)[..., ::gap]
    return x


def extract_patches(
    x: Tensor, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int], padding: str | Pairs
) -> Tensor:
    """Each window as channels. Unlike in `F.unfold`, the old channels change fastest."""
    windows = sliding_windows(x, kernel, stride, dilation, padding)
    return windows.movedim(1, -1).flatten(len(kernel) + 1).movedim(-1, 1)


def dilate(x: Tensor, weight: Tensor, stride: Sequence[int], dilation: Sequence[int], padding: str | Pairs) -> Tensor:
    """Grey-scale dilation: the largest sum of pixel and weight in a window. `weight` is (channels, height, width)."""
    if weight.shape[0] != x.shape[1]:
        raise ValueError(f"cannot dilate {x.shape[1]} channels with weights for {weight.shape[0]}")
    window = (weight.shape[1:], stride, dilation, padding)
    inside = sliding_windows(x.new_ones((1, 1, *x.shape[2:]), dtype=torch.bool), *window)
    sums = sliding_windows(x, *window) + weight[:, None, None]
    lowest = (torch.finfo if x.is_floating_point() else torch.iinfo)(x.dtype).min
    return torch.where(inside & (sums > lowest), sums, lowest).flatten(-2).max(-1).values
