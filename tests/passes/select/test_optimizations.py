import copy
import itertools
import json
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
from support.model_harness import (
    assert_matches,
    assert_passes_ruff,
    forward_source,
    layer_counts,
    randomize,
    save_function,
    save_serving_only,
)
from torch import nn

import tensorferry
from tensorferry.runtime.common import masked_recurrent

L = tf_keras.layers


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.fixture(scope="module")
def convnet(tmp_path_factory):
    image = L.Input((None, None, 3))
    x = L.ReLU()(L.BatchNormalization()(L.Conv2D(8, 3, strides=2, padding="same", use_bias=False)(image)))
    x = L.MaxPool2D(3, 2)(L.ZeroPadding2D(1)(x))
    shared = L.Conv2D(8, 1)
    x = x + L.BatchNormalization(scale=False)(shared(x)) + L.BatchNormalization(center=False)(shared(x * x))
    x = L.ReLU(6)(L.BatchNormalization()(L.DepthwiseConv2D(3, 2)(L.ZeroPadding2D(((0, 1), (2, 1)))(x))))
    kept = L.Conv2D(8, 2, padding="same")(x)
    x = L.BatchNormalization()(kept) * tf.nn.relu(kept)
    x = L.BatchNormalization()(L.Conv2DTranspose(4, 2, 2)(L.Dropout(0.5)(x)))
    x = L.BatchNormalization()(L.Dense(5)(L.GlobalAvgPool2D()(x)))
    model = randomize(tf_keras.Model(image, x))
    path = save_serving_only(model, tmp_path_factory.mktemp("convnet"))
    return model, path, tensorferry.load(path, optimize=True)


def test_norms_and_padding_are_folded_and_the_result_is_the_same(convnet):
    model, _, optimized = convnet
    for shape in ((1, 32, 32, 3), (3, 21, 26, 3)):
        assert_matches(optimized, model, normal(*shape))
    # One norm stays, since something else reads its input.
    assert layer_counts(optimized) == {"PackedConv2d": 5, "BatchNorm2d": 1, "ConvTranspose2d": 1, "PackedLinear": 1}
    assert "F.pad" not in forward_source(optimized)
    assert "residual=" in forward_source(optimized)


def test_train_is_a_clear_error_and_nothing_needs_a_gradient(convnet):
    _, path, optimized = convnet
    with pytest.raises(RuntimeError, match="optimized for inference, and cannot train"):
        optimized.train()
    assert not any(module.training for module in optimized.eval().modules())
    assert not optimized(normal(1, 16, 16, 3))["y"].requires_grad
    with pytest.raises(tensorferry.TensorferryError, match="cannot train"):
        tensorferry.load(path, optimize=True, trainable="*")


def test_nan_reaches_the_output_and_the_input_is_left_alone(convnet):
    image = torch.from_numpy(normal(2, 16, 16, 3))
    image[0, 4, 4] = torch.nan
    before = image.clone()
    assert convnet[2](image)["y"].isnan().all(1).tolist() == [True, False]
    torch.testing.assert_close(image, before, equal_nan=True, rtol=0, atol=0)


def test_copies_new_weights_double_precision_and_input_gradients_work(convnet):
    model, _, optimized = convnet
    image = normal(2, 16, 16, 3)
    expected = optimized(image)["y"]
    twin = copy.deepcopy(optimized)
    torch.testing.assert_close(twin(image)["y"], expected)
    twin.load_state_dict({key: 2 * tensor for key, tensor in optimized.state_dict().items()})
    doubled = twin(image)["y"]
    assert not torch.allclose(doubled, expected)
    torch.testing.assert_close(twin.double()(image)["y"].float(), doubled, rtol=1e-3, atol=1e-3)

    given, watched = torch.tensor(image, requires_grad=True), tf.constant(image)
    optimized(given)["y"].sum().backward()
    with tf.GradientTape() as tape:
        tape.watch(watched)
        result = model(watched)
    np.testing.assert_allclose(given.grad, tape.gradient(result, watched), atol=1e-5)


def test_the_folder_runs_without_tensorferry_or_a_compiler(convnet, command, tmp_path):
    model, path, _ = convnet
    assert command("convert", path, "-o", tmp_path / "out", "--optimize").status == 0
    assert_passes_ruff(tmp_path / "out")
    manifest = json.loads((tmp_path / "out" / "manifest.json").read_text())
    assert manifest["optimized"]
    assert not any(weight["trainable"] for weight in manifest["weights"])
    script = (
        "import sys; sys.modules['tensorferry'] = None; import model, torch; "
        "print(model.load()(torch.ones(1, 16, 16, 3))['y'].tolist())"
    )
    bare = {"PATH": "", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path / "out", env=bare)
    np.testing.assert_allclose(json.loads(printed), model(np.ones((1, 16, 16, 3))), atol=1e-5)


def test_without_onednn_or_a_compiler_it_still_works(convnet, monkeypatch, tmp_path):
    model, path, _ = convnet
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    monkeypatch.setenv("CC", "false")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    optimized = tensorferry.load(path, optimize=True)
    assert_matches(optimized, model, normal(1, 17, 16, 3))
    assert {name for sizes in optimized.kernel_plan().values() for name in sizes.values()} <= {"torch", "matmul"}


def test_a_loop_does_not_overwrite_what_lies_outside_it(tmp_path):
    def function(x, count):
        outer, total = x * 3.0, x
        return {"y": tf.while_loop(lambda i, _: i < count, lambda i, t: (i + 1, t + tf.nn.elu(outer)), (0, total))[1]}

    optimized = tensorferry.load(
        save_function(function, tmp_path, {"x": [None], "count": ([], tf.int32)}), optimize=True
    )
    x = normal(6)
    np.testing.assert_allclose(optimized(x=x, count=3)["y"], function(x, 3)["y"], rtol=1e-5)


def test_a_shared_layer_keeps_each_calls_own_activation(tmp_path):
    image, shared, own = L.Input((6, 6, 8)), L.Conv2D(8, 1), L.Conv2D(8, 1)
    x = L.ReLU()(shared(image)) + shared(image * image)
    model = randomize(tf_keras.Model(image, L.ReLU(6)(own(x) + image)))
    optimized = tensorferry.load(save_serving_only(model, tmp_path), optimize=True)
    assert_matches(optimized, model, normal(2, 6, 6, 8))
    assert [layer.activation for layer in optimized.modules() if isinstance(layer, nn.Conv2d)] == [None, "relu6"]


@pytest.mark.parametrize(
    ("options", "is_crossed", "name", "width"),
    [
        ({}, False, "query_key_value", 24),
        ({"use_bias": False, "value_dim": 6}, False, "query_key_value", 28),
        ({}, True, "key_value", 16),
    ],
)
def test_the_projections_of_one_tensor_are_one_layer_also_when_shared(tmp_path, options, is_crossed, name, width):
    x, attention = L.Input((None, 12)), L.MultiHeadAttention(2, 4, **options)
    y = attention(x, x * x if is_crossed else x)
    model = randomize(tf_keras.Model(x, attention(y, x if is_crossed else y)))
    optimized = tensorferry.load(save_serving_only(model, tmp_path), optimize=True)
    linears = {path: layer for path, layer in optimized.named_modules() if isinstance(layer, nn.Linear)}
    assert len(linears) == 2 + is_crossed
    assert [layer.out_features for path, layer in linears.items() if path.endswith(name)] == [width]
    for shape in ((1, 1, 12), (3, 7, 12)):
        assert_matches(optimized, model, normal(*shape))
    given = torch.from_numpy(normal(2, 5, 12)).requires_grad_()
    with tf.GradientTape() as tape:
        tape.watch(original := tf.constant(normal(2, 5, 12)))
        total = tf.reduce_sum(model(original))
    (gradient,) = torch.autograd.grad(optimized(given)["y"].sum(), given)
    np.testing.assert_allclose(gradient, tape.gradient(total, original), rtol=1e-3, atol=1e-4)


def test_a_plan_fixes_the_kernels_of_another_copy(convnet):
    _, path, optimized = convnet
    image = normal(2, 16, 16, 3)
    expected = optimized(image)["y"]
    plan = json.loads(json.dumps(optimized.kernel_plan()))
    other = tensorferry.load(path, optimize=True).fix_kernels(plan)
    assert torch.equal(other(image)["y"], expected)
    assert other.kernel_plan() == plan
    by_torch = {layer: dict.fromkeys(sizes, "torch") for layer, sizes in plan.items()}
    torch.testing.assert_close(other.fix_kernels(by_torch)(image)["y"], expected, rtol=1e-4, atol=1e-4)
    assert copy.deepcopy(other).kernel_plan() == by_torch
    with pytest.raises(ValueError, match="no layer or kernel 'elsewhere'"):
        other.fix_kernels({"elsewhere": {}})


def test_a_gru_gets_its_kernel_with_and_without_padding(tmp_path):
    steps = L.Input((None, 3))
    model = randomize(tf_keras.Model(steps, L.GRU(17)(L.GRU(20, return_sequences=True)(L.Masking()(steps)))))
    model.save(tmp_path / "model.h5")
    optimized, x = tensorferry.load(tmp_path / "model.h5", optimize=True), normal(3, 7, 3)
    assert layer_counts(optimized) == {"PackedGRU": 2}
    for kept in (7, 7, 7, 7, 4):
        x[1, kept:] = 0
        assert_matches(optimized, model, x)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_full_mask_gives_what_the_masked_run_gives(kind):
    for batch_first, with_cell, least in itertools.product((True, False), {False, kind is nn.LSTM}, (0, 0.5)):
        layer, x = kind(3, 4, batch_first=batch_first), torch.randn(5, 5, 3)
        arguments = (layer, x, torch.rand(5, 5) >= least, None, True, with_cell)
        found = masked_recurrent.run_masked(*arguments)
        torch.testing.assert_close(found, masked_recurrent._run_on_kept_steps(*arguments))
        assert found[0].is_contiguous()
