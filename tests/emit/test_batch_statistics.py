"""In training, a batch norm on channels-last memory is as exact as torch's in float64, and keeps that layout."""

import copy
import math
import sys

import pytest
import torch
from torch import nn

from tensorferry.runtime.common.batch_norms import mend_batch_statistics, track_biased_variance
from tensorferry.runtime.cpu import compiled_norm

KINDS = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}


@pytest.fixture(autouse=True, params=["compiled", "without a compiler"])
def routine(request, monkeypatch):
    if request.param != "compiled":
        monkeypatch.setattr(compiled_norm, "norm_library", lambda: None)
    elif sys.platform == "linux":
        assert compiled_norm.norm_library()


def norms(rank, channels, **options):
    norm = KINDS[rank](channels, eps=1e-3, **options)
    for weight in norm.parameters():
        nn.init.normal_(weight)
    exact = copy.deepcopy(norm).double()
    mend_batch_statistics(norm)
    return norm, exact


def step(norm, x, gradient):
    x = x.detach().requires_grad_()
    y = norm(x)
    return y, *torch.autograd.grad(y, [x, *norm.parameters()], gradient), norm.running_mean, norm.running_var


def assert_alike(ours, exact, tolerance):
    for found, wanted in zip(ours, exact, strict=True):
        torch.testing.assert_close(found.double(), wanted, rtol=0, atol=tolerance * max(wanted.abs().max().item(), 1))


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize(
    "shape",
    [
        (4, 9, 9, 5),
        (1, 20, 30, 3),
        (16, 1, 1, 4),
        (2, 8, 1, 5),
        (1, 1, 1031, 2),
        (3, 50, 6),
        (2, 3, 4, 5, 6),
        (2048, 3),
        (3, 29, 31, 77),
    ],
)
def test_results_gradients_and_statistics(shape, affine):
    norm, exact = norms(len(shape), shape[-1], affine=affine)
    x = torch.randn(shape).movedim(-1, 1)
    for gradient in (torch.randn(shape).movedim(-1, 1), torch.randn(x.shape), torch.ones(()).expand(x.shape)):
        assert_alike(
            step(norm, x, gradient), step(exact, x.double().contiguous(), gradient.double().contiguous()), 2e-4
        )


@pytest.mark.parametrize("is_hooked", [False, True])
def test_a_flat_image_with_a_large_mean_is_not_summed_roughly(is_hooked):
    norm, exact = norms(4, 8)
    if is_hooked:
        norm.register_full_backward_hook(lambda *_: None)
    x, gradient = (torch.rand(8).add(20).repeat(2, 256, 256, 1).movedim(-1, 1) for _ in range(2))
    x[:, :, 100:164, 100:164] += torch.rand(2, 8, 64, 64)
    gradient[:, :, 100:164, 100:164] += 20 * torch.rand(2, 8, 64, 64)
    ours = step(norm, x, gradient)
    assert is_hooked or ours[0].is_contiguous(memory_format=torch.channels_last)
    wanted = step(exact, x.double().contiguous(), gradient.double().contiguous())
    # torch's own kernel is off by 1e-2 in the result, and by half in the gradients.
    assert_alike(ours[:1], wanted[:1], 3e-5)
    assert_alike(ours, wanted, 2e-3)


def test_an_outlier_in_the_first_pixel_costs_no_accuracy():
    norm, exact = norms(4, 8)
    x = torch.full((2, 200, 200, 8), 30.1).movedim(-1, 1)
    x[0, :, 0, 0] = 0
    gradient = torch.randn_like(x)
    assert_alike(step(norm, x, gradient), step(exact, x.double().contiguous(), gradient.double().contiguous()), 2e-5)


@pytest.mark.parametrize("odd", [math.nan, math.inf])
def test_odd_numbers_spoil_only_their_own_channel(odd):
    for spoilt in range(2):
        (norm, exact), given = norms(4, 3), [torch.randn(4, 6, 6, 3).movedim(-1, 1) for _ in range(2)]
        given[spoilt][1, 1, 2, 3] = odd
        wanted = step(exact, *(each.double().contiguous() for each in given))
        for found, expected in zip(step(norm, *given), wanted, strict=True):
            assert torch.equal(found.isfinite(), expected.isfinite())
            assert_alike([found.nan_to_num(0, 0, 0)], [expected.nan_to_num(0, 0, 0)], 2e-4)


def test_a_fixed_input_no_statistics_and_weights_of_a_wrong_size():
    norm, exact = norms(4, 5, track_running_stats=False)
    x = torch.randn(4, 6, 6, 5).movedim(-1, 1)
    for each, given in ((norm, x), (exact, x.double().contiguous())):
        each(given).sin().sum().backward()
    assert_alike([norm.weight.grad, norm.bias.grad], [exact.weight.grad, exact.bias.grad], 1e-5)
    with pytest.raises(RuntimeError):
        norms(4, 3)[0](x)


def test_second_derivatives_and_tangents():
    x = torch.randn(4, 6, 6, 3).movedim(-1, 1)

    def derivatives(norm, x):
        (slope,) = torch.autograd.grad(norm(x.requires_grad_()).sin().sum(), x, create_graph=True)
        with torch.autograd.forward_ad.dual_level():
            tangent = torch.autograd.forward_ad.unpack_dual(norm(torch.autograd.forward_ad.make_dual(x, x.sin())))[1]
        return slope, tangent, *torch.autograd.grad(slope.square().sum(), [x, *norm.parameters()])

    norm, exact = norms(4, 3)
    assert_alike(derivatives(norm, x.clone()), derivatives(exact, x.double().contiguous()), 1e-4)


def test_a_batch_of_gradients():
    x, gradients = torch.randn(4, 6, 6, 3).movedim(-1, 1).requires_grad_(), torch.randn(2, 4, 3, 6, 6)
    y = norms(4, 3)[0](x)
    each = [torch.autograd.grad(y, x, gradient, retain_graph=True)[0] for gradient in gradients]
    torch.testing.assert_close(torch.autograd.grad(y, x, gradients, is_grads_batched=True)[0], torch.stack(each))


def test_hooks_see_plain_values_and_the_result_may_change_in_place():
    norm, exact = norms(4, 3)
    track_biased_variance(norm)
    seen = []
    norm.register_forward_hook(lambda _, arguments, y: seen.extend([arguments[0] + 0, y]))
    x = torch.randn(4, 6, 6, 3).movedim(-1, 1)
    for each, given in ((norm, x), (exact, x.double())):
        each(given).relu_().sum().backward()
    assert [type(value) for value in seen] == [torch.Tensor] * 2
    assert_alike([norm.weight.grad], [exact.weight.grad], 1e-5)
    torch.testing.assert_close(norm.running_var, 0.9 + 0.1 * x.var((0, 2, 3), correction=0))
