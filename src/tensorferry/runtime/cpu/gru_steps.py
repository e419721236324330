"""Train a GRU with one node of autograd for all its steps. On a CPU, torch makes over a dozen for each step."""

from typing import Any

import torch
from torch import Tensor, nn

from tensorferry.runtime.cpu.observers import is_eager_cpu_floats, is_eager_cpu_weight
from tensorferry.runtime.cpu.onednn_linear import quickest_linear

_LEAST_GRU_STEPS = 8


def speed_up_grus(model: Any) -> None:
    """For the time that the model trains on a CPU."""
    model.further_routes = {nn.GRU: _mark_for_gru_steps}


def _mark_for_gru_steps(layer: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    is_simple = layer.num_layers == 1 and not layer.bidirectional
    if not (is_simple and args and is_eager_cpu_floats(x := args[0]) and x.dim() == 3 and x.numel()):
        return None
    return (x.as_subclass(SteppedAtOnce), *args[1:]) if x.shape[int(layer.batch_first)] >= _LEAST_GRU_STEPS else None


class SteppedAtOnce(Tensor):
    """Marks the input of a GRU. For every other function it is a plain tensor."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch.gru and len(args) == 9 and _suits_gru_steps(args[1], args[2]):
                return _gru_at_once(args[0], args[1], args[2], batch_first=args[8])
            return func(*args, **(kwargs or {}))


def _suits_gru_steps(start: Tensor, weights: list[Tensor]) -> bool:
    return all(map(is_eager_cpu_weight, (start, *weights))) and len(start) == 1


def _gru_at_once(x: Tensor, start: Tensor, weights: list[Tensor], batch_first: bool) -> tuple[Tensor, Tensor]:
    input_weight, weight, input_bias, bias, *_ = *weights, None, weights[1].new_zeros(len(weights[1]))
    projected = quickest_linear(x.transpose(0, int(batch_first)).contiguous(), input_weight, input_bias)
    states: Tensor = _GruSteps.apply(projected, start[0], weight, bias)  # type: ignore[no-untyped-call]
    return states.transpose(0, int(batch_first)), states[-1:].clone()


class _GruSteps(torch.autograd.Function):
    """`projected` has the inputs' share of the reset, update and candidate gates, with time as its first axis."""

    @staticmethod
    def forward(ctx: Any, projected: Tensor, start: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        width, matrix = start.shape[1], weight.T.contiguous()
        states = start.repeat(len(projected) + 1, 1, 1)
        # These become the reset and update gates, and the state's share of the candidate.
        gates, candidates = projected + bias, projected[..., 2 * width :].clone()
        gates[..., 2 * width :] = bias[2 * width :]
        parts = gates, gates[..., : 2 * width], *gates.chunk(3, 2), candidates, states[1:]
        state = start
        for sums, sigmoids, reset, update, share, candidate, following in zip(*parts, strict=True):
            sums.addmm_(state, matrix)
            sigmoids.sigmoid_()
            candidate.addcmul_(reset, share).tanh_()
            state = torch.addcmul(candidate, update, state - candidate, out=following)
        ctx.save_for_backward(projected, start, weight, bias, gates, candidates, states)
        return states[1:].clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        *given, gates, candidates, states = ctx.saved_tensors
        if torch.is_grad_enabled() or not is_eager_cpu_floats(gradient):
            return _gru_gradients_by_autograd(gradient, given, ctx.needs_input_grad)
        (reset, update, share), earlier, weight = gates.chunk(3, 2), states[:-1], given[2]
        # How each state moves with the sums of its gates. The loop multiplies that by the state's whole gradient.
        by_candidate = (1 - update) * (1 - candidates.square())
        by_share = by_candidate * reset
        slopes = torch.stack(
            [by_share * share * (1 - reset), (earlier - candidates) * update * (1 - update), by_share], 2
        )
        totals, of_sums = torch.cat([torch.zeros_like(states[:1]), gradient]), slopes.flatten(2)
        steps = zip(slopes, of_sums, update, totals[1:, :, None], totals[1:], totals[:-1], strict=True)
        for slope, flat, kept, spread, total, total_before in reversed(list(steps)):
            slope.mul_(spread)
            total_before.addcmul_(total, kept).addmm_(flat, weight)
        of_weight = of_sums.flatten(0, 1).T @ earlier.flatten(0, 1) if ctx.needs_input_grad[2] else None
        of_bias = of_sums.sum((0, 1))
        torch.mul(by_candidate, totals[1:], out=slopes[:, :, 2])
        return of_sums, totals[0], of_weight, of_bias


def _gru_gradients_by_autograd(gradient: Tensor, given: list[Tensor], needs: tuple[bool, ...]) -> tuple[Any, ...]:
    """For second derivatives and batches of gradients."""
    makes_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, so that a weight which also made the start or the inputs gets no gradient twice.
        projected, state, weight, bias = aliases = [each.view_as(each) for each in given]
        states = []
        for step in projected:
            own, shares = step.chunk(3, 1), torch.addmm(bias, state, weight.T).chunk(3, 1)
            candidate = (own[2] + (own[0] + shares[0]).sigmoid() * shares[2]).tanh()
            states.append(state := candidate + (own[1] + shares[1]).sigmoid() * (state - candidate))
        wanted = [each for each, is_needed in zip(aliases, needs, strict=True) if is_needed]
        found = iter(torch.autograd.grad(torch.stack(states), wanted, gradient, create_graph=makes_graph))
    return tuple(next(found) if is_needed else None for is_needed in needs)
