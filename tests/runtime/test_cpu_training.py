"""What speeds up training on a CPU changes nothing but rounding."""

import copy
import math
import pickle
import random

import pytest
import tensorflow as tf
import tf_keras
import torch
import torch.nn.functional as F
from support.model_harness import randomize
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensorferry
from tensorferry.runtime.common import attention, module
from tensorferry.runtime.common.padding import flat_padding, same_padding
from tensorferry.runtime.common.pooling import max_pool
from tensorferry.runtime.cpu import gru_steps, layer_routes, onednn_linear
from tensorferry.verify.fixed_draws import FixedDraws


class Dense(module.ConvertedModule):
    def __init__(self, inputs=256, outputs=512, bias=True):
        super().__init__([module.Input("x", torch.float32, None)], ["y"])
        self.linear = nn.Linear(inputs, outputs, bias)

    def forward(self, x):
        return self.linear(x)


@pytest.fixture
def on_amd(monkeypatch):
    for user in (layer_routes, onednn_linear):
        monkeypatch.setattr(user, "is_mkl_held_back", lambda: True)


def has_node(result, name):
    nodes = [result.grad_fn]
    for node in nodes:
        nodes += [earlier for earlier, _ in node.next_functions if earlier and earlier not in nodes]
    return any(name in node.name() for node in nodes)


def is_convolved(result):
    return has_node(result, "Convolution")


@pytest.mark.usefixtures("on_amd")
def test_a_large_linear_layer_gives_its_results_and_gradients_through_onednn():
    draw = random.Random(0)
    for _ in range(8):
        inputs, outputs = draw.choice([16, 33, 256]), draw.choice([17, 200, 515])
        model = Dense(inputs, outputs, draw.random() < 0.5).train()
        rows = max(2**25 // (inputs * outputs), 128) // 3 + 1
        x = draw.choice([torch.randn(3, rows, inputs), torch.randn(inputs, 3 * rows).T]).requires_grad_()
        y, exact = model(x), copy.deepcopy(model.linear).double()
        assert is_convolved(y) and type(y) is torch.Tensor and y.is_contiguous()
        gradient, wanted = torch.randn_like(y), exact(x.double())
        found = y, *torch.autograd.grad(y, [x, *model.parameters()], gradient)
        for ours, theirs in zip(
            found, (wanted, *torch.autograd.grad(wanted, [x, *exact.parameters()], gradient)), strict=True
        ):
            torch.testing.assert_close(ours.double(), theirs.double(), rtol=0, atol=1e-4 * theirs.abs().max().item())


@pytest.mark.usefixtures("on_amd")
def test_only_a_model_that_trains_has_the_hook():
    model, x = Dense().train(), torch.randn(256, 256)
    assert not model.linear._forward_pre_hooks
    assert is_convolved(model(x)) and not is_convolved(model(x[:8]))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        assert is_convolved(twin(x))
        assert not twin.eval().linear._forward_pre_hooks and not is_convolved(twin(x))
    model.training = True  # as Lightning restores it
    assert is_convolved(model(x))


@pytest.mark.usefixtures("on_amd")
def test_checkpoints_autocast_odd_numbers_and_wrong_sizes_go_as_in_torchs_layer():
    model, x = Dense().train(), torch.randn(256, 256, requires_grad=True)
    (expected,) = torch.autograd.grad(model(x).square().sum(), x)
    (found,) = torch.autograd.grad(checkpoint(model.linear, x, use_reentrant=False).square().sum(), x)
    assert torch.equal(found, expected)
    with torch.autocast("cpu"):
        assert model(x).dtype == torch.bfloat16
    odd = x.detach().clone()
    odd[3, 5], odd[9, 0] = math.inf, math.nan
    torch.testing.assert_close(model(odd), F.linear(odd, *model.parameters()), rtol=0, atol=1e-4, equal_nan=True)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(torch.randn(512, 128))
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), model(x), rtol=0, atol=1e-4)


def routed_gru(*sizes, **options):
    plain = nn.GRU(*sizes, **options)
    routed = copy.deepcopy(plain)
    gru_steps.speed_up_grus(routed)
    layer_routes.route_layers(routed, True)
    return routed, plain


@pytest.mark.parametrize(
    "options", [{}, {"batch_first": True}, {"bias": False}, {"num_layers": 2}, {"bidirectional": True}]
)
@pytest.mark.parametrize("odd", [1.0, math.inf, math.nan])
def test_a_gru_gives_torchs_results_and_gradients(options, odd):
    x, start = torch.randn(9, 9, 5), torch.randn(2 if {"num_layers", "bidirectional"} & {*options} else 1, 9, 7)
    x[2, 3, 1] = odd
    for given in ([x.requires_grad_()], [x, start.requires_grad_()]):
        results = []
        for layer in routed_gru(5, 7, **options):
            states, last = layer(*given)
            loss = states.relu_().sin().sum() + last.mul_(2).cos().sum()
            results.append([states, last, *torch.autograd.grad(loss, [*given, *layer.parameters()])])
        assert has_node(results[0][0], "GruSteps") == (len(start) == 1)
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5, equal_nan=True)


def test_a_converted_gru_with_padding_trains_as_the_original(tmp_path):
    steps, layers = tf_keras.Input((12, 3)), tf_keras.layers
    original = randomize(tf_keras.Model(steps, layers.GRU(5, return_sequences=True)(layers.Masking()(steps))))
    original.save(tmp_path / "model.h5")
    model, x = tensorferry.load(tmp_path / "model.h5").train(), torch.randn(4, 12, 3)
    x[1, 7:] = x[2, :3] = 0
    (y,) = model(x.requires_grad_()).values()
    with tf.GradientTape() as tape:
        tape.watch(given := tf.constant(x.detach().numpy()))
        loss = tf.reduce_sum(tf.sin(original(given, training=True)))
    assert has_node(y, "GruSteps")
    torch.testing.assert_close(
        torch.autograd.grad(y.sin().sum(), x)[0], torch.tensor(tape.gradient(loss, given).numpy())
    )


def test_a_gru_has_second_derivatives_and_batches_of_gradients():
    x, results = torch.randn(8, 2, 3, requires_grad=True), []
    for layer in routed_gru(3, 3):
        states = layer(*layer(x))[0]
        batch = torch.autograd.grad(
            states, x, torch.eye(48).view(48, 8, 2, 3), retain_graph=True, is_grads_batched=True
        )
        slopes = torch.autograd.grad(states.square().sum(), [x, *layer.parameters()], create_graph=True)
        curves = torch.autograd.grad(sum(slope.square().sum() for slope in slopes), [x, *layer.parameters()])
        results.append([batch, slopes, curves, layer.requires_grad_(False)(x)[0].sum().backward() or x.grad])
        x.grad = None
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_a_max_pool_without_a_padded_copy_has_the_same_windows():
    draw = random.Random(0)
    for _ in range(600):
        rank = draw.randint(1, 3)
        kernel, stride = (tuple(draw.randint(1, 4) for _ in range(rank)) for _ in range(2))
        x = torch.randn(2, 3, *(draw.randint(4, 8) for _ in range(rank))).sub_(9).requires_grad_()
        pairs = draw.choice([same_padding(x.shape[2:], kernel, stride), [divmod(draw.randrange(9), 3) for _ in kernel]])
        pool = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[rank - 1]
        found, expected = (
            max_pool(x, kernel, stride, pairs),
            pool(F.pad(x, flat_padding(pairs), value=-math.inf), kernel, stride),
        )
        assert torch.equal(found, expected)
        assert torch.equal(*(torch.autograd.grad(y, x, torch.ones_like(y))[0] for y in (found, expected)))
    for size in (47, 24):
        pooled = max_pool(x := torch.randn(1, 2, size, size, requires_grad=True), 3, 2, "same")
        assert pooled.grad_fn.next_functions[0][0].variable is x


@pytest.mark.parametrize("rate", [1e-12, 0.1, 0.5, 0.97])
def test_attentions_dropout_has_its_rate_and_follows_the_seed(rate):
    x, results = torch.ones(999, 1001), []
    with FixedDraws(0.4):  # as in `verify --train`
        assert (attention._dropped_out(x, rate) != 0).unique().tolist() == [rate < 0.4]
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        results.append(attention._dropped_out(x, rate))
    assert torch.equal(*results[:2]) and (rate < 1e-9 or not torch.equal(*results[1:]))
    torch.testing.assert_close(results[0].max(), torch.tensor(1 / (1 - rate)))
    for half in (results[0].flatten()[::2], results[0].flatten()[1::2]):
        assert abs((half == 0).float().mean() - rate) < 3e-3
