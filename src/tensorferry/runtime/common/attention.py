"""Attention: torch's fused kernel where that gives what the separate ops give, and those ops elsewhere."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorferry.runtime.common.casts import widened
from tensorferry.runtime.common.guarded_kernels import is_readable

# Such a score is far above a fill of -1e9, and adding it to -1e30 changes nothing, even in float64.
_LARGEST_FUSED_SCORE = 1e8
# The backward pass rebuilds each row from its log-sum-exp, in which a mask of -1e9 over all of it drowns its length.
_LARGEST_TRAINED_SHIFT = 32.0


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    fill: float = -math.inf,
) -> Tensor:
    """As torch's, but NaN and infinity come out where a softmax between two products puts them.

    A float mask is added to the scores. `fill` is the number that hides a key: a float mask holds it, and a bool mask
    puts it in place of the score where it is false. `is_causal` takes the place of a mask.
    """
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    added = attn_mask
    if attn_mask is not None:
        if math.isfinite(fill):
            query, attn_mask, fill = _within_range(query, attn_mask, fill)
        is_added = attn_mask.is_floating_point()
        # The kernel can only add. Adding so low a number gives the number itself, whatever the score.
        low = min(fill, max(-1e30, torch.finfo(query.dtype).min))
        added = attn_mask.to(query.dtype) if is_added else torch.where(attn_mask, query.new_zeros(()), low)
    has_kernel = not (dropout_p and query.is_cpu)  # There, torch runs separate ops too, and more of them.
    if has_kernel and _suits_kernel(query, key, value, added) and _stays_right(query, key, value, added, scale):
        return F.scaled_dot_product_attention(query, key, value, added, dropout_p, is_causal, scale=scale)
    scores = (query * scale) @ key.mT
    if is_causal:
        scores = scores + scores.new_full(scores.shape[-2:], -math.inf).triu(1)
    elif attn_mask is not None:
        scores = scores + attn_mask if is_added else torch.where(attn_mask, scores, fill)
    return _dropped_out(scores.softmax(-1), dropout_p) @ value


def _dropped_out(x: Tensor, rate: float) -> Tensor:
    """As `F.dropout`, which on a CPU spends most of its time drawing 64 bits for each number. This draws 32."""
    if not (0 < rate < 1 and is_readable(x) and x.is_cpu):
        return F.dropout(x, rate)
    return x * x.new_empty(x.shape, dtype=torch.float32).uniform_().ge_(rate).div_(1 - rate).to(x.dtype)


def _within_range(query: Tensor, mask: Tensor, fill: float) -> tuple[Tensor, Tensor, float]:
    """After `half()`, -1e9 is -inf. In float32 it drowns the scores of a row that it covers whole, which evens them."""
    least = torch.finfo(query.dtype).min
    if fill < least and mask.is_floating_point():
        is_covered = mask.isneginf().all(-1, keepdim=True)
        query, mask = query * ~is_covered, mask.masked_fill(is_covered, 0)
    return query, mask, max(fill, least)


def _suits_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    operands = [x for x in (query, key, value, mask) if x is not None]
    if not all(is_readable(x) and x.numel() for x in operands):
        return False
    if mask is None:
        return True
    sizes = zip(mask.shape[-2::-1], query.shape[-2::-1], strict=False)
    return 2 <= mask.dim() <= query.dim() and all(wide in (1, size) for wide, size in sizes)


def _stays_right(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> bool:
    """The kernel gives zeros for a row of NaN or -inf, skips what causality hides, and does not overflow in 16 bits."""
    lengths = [torch.linalg.vector_norm(x.detach(), dim=-1).amax() for x in (query, key, value)]
    shift = query.new_zeros(()) if mask is None else mask.detach().amax(-1).abs().amax()
    longest_query, longest_key, longest_value, largest_shift = widened(torch.stack([*lengths, shift]))
    trains = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (query, key, value, mask))
    reach = longest_value.addcmul(longest_query, longest_key, value=abs(scale))
    # Python reads only the verdict, which a replay can check.
    is_right = (reach < _LARGEST_FUSED_SCORE) & (largest_shift.add(reach, alpha=4) < torch.finfo(query.dtype).max)
    return bool(is_right & (largest_shift <= _LARGEST_TRAINED_SHIFT) if trains else is_right)
