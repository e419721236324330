"""A repeated call of an optimized model skips its Python, gives the same bits, and misses no edit."""

import copy
import gc
import pickle
import random
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorflow as tf
import tf_keras
import torch
from support.model_harness import assert_matches, randomize, save_function, save_serving_only
from torch import nn
from torch.nn.utils import parametrize, prune

import tensorferry
from tensorferry.emit.folder import import_model

L = tf_keras.layers
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="kernels are compiled only on Linux")


def helpers_of(model):
    return sys.modules[type(model).__module__].ops


def layers_run(model, *inputs):
    """The result, and how many of the model's layers ran their Python."""
    called = []
    layers = {id(layer) for layer in model.modules() if layer is not model}
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(id(frame.f_locals.get("self")) in layers))
    try:
        return model(*inputs), sum(called)
    finally:
        sys.setprofile(None)


def replaying(model, *inputs):
    for _ in range(20):
        if layers_run(model, *inputs)[1] == 0:
            return model
    pytest.fail("the call is never replayed")


def unreplayed(model, *inputs):
    with torch.device("cpu"):  # A function mode has to see every call.
        result, count = layers_run(model, *inputs)
    assert count
    return result


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def chains_of(model):
    ((_, recording),) = model._replayer.recordings.values()
    return [step for step in recording.steps if hasattr(step, "slices")]


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    image = L.Input((None, None, 3))
    x = L.MaxPool2D(2, 1)(L.Conv2D(20, 3, padding="same", activation="relu", name="first")(image))
    for stride in (2, 1, 2):
        y = L.DepthwiseConv2D(3, stride, "same")(L.Conv2D(37, 1, activation="relu6")(L.ReLU()(x)))
        gates = L.Conv2D(37, 1)(L.Conv2D(9, 1, activation="relu")(L.GlobalAvgPool2D(keepdims=True)(y)))
        y = L.Conv2D(20, 1)(gates * y if stride == 1 else y * gates)
        x = L.ReLU()(L.MaxPool2D(3, 1, "same")(y) + y) + x if stride == 1 else y
    pooled = L.GlobalAvgPool2D()(x)
    model = randomize(tf_keras.Model(image, L.Dense(5, name="head")(L.BatchNormalization()(pooled))))
    return model, save_serving_only(model, tmp_path_factory.mktemp("network"))


@pytest.fixture(scope="module")
def converted(network):
    return tensorferry.load(network[1], optimize=True).fix_kernels()


@pytest.fixture
def model(converted):
    return copy.deepcopy(converted)


def test_a_replay_gives_the_same_bits_for_other_numbers(network, model):
    for shape in ((1, 16, 16, 3), (5, 13, 21, 3)):
        replaying(model, torch.randn(shape))
        for odd in (1.0, torch.nan, torch.inf):
            x = torch.randn(shape)
            x[0, 3, 3] = odd
            result, count = layers_run(model, x)
            assert count == 0
            assert_same_bits(result, unreplayed(model, x))
        assert_matches(model, network[0], torch.randn(shape).numpy())


@on_linux
def test_one_native_call_runs_the_layers_in_any_slices(model):
    x = torch.randn(7, 16, 16, 3)
    expected = unreplayed(replaying(model, x), x)
    chains = chains_of(model)
    assert 1 < len(chains) < 6 and max(len(chain._kernels) for chain in chains) > 8
    for slicing in ((1, 1, 1), (2, 1, 2), (3, 2, 1), (1, 3, 1), (7, 1, 3)):
        for chain in chains:
            chain.slices.chosen = helpers_of(model).Slicing(*slicing)
        assert_same_bits(model(x), expected)


def test_the_fastest_slicing_is_kept_and_a_large_batch_takes_bounded_memory(model):
    ops = helpers_of(model)
    chooser = ops.SliceChooser(1000, 400_000, 2)
    slicings = ops.likely_slicings(1000, 400_000, 2)
    assert len(slicings) == 4 and all(each.samples * each.lanes * 400_000 <= 64 << 20 for each in slicings)
    for _ in range(12):
        slicing = chooser.next()
        chooser.took(slicing, 1 if slicing == slicings[2] else 2)
    assert chooser.chosen == chooser.next() == slicings[2]


def test_buffers_that_are_live_together_never_overlap(model):
    draw = random.Random(0)
    for _ in range(100):
        lifetimes = [(turn, turn, turn + draw.choice([0, 1, 1, 1, 5])) for turn in range(20)]
        sizes = {turn: draw.randint(1, 100) for turn in range(20)}
        offsets, room = helpers_of(model)._packed_buffers(iter(lifetimes), sizes, {19})
        assert room < sum(sizes.values())
        for turn in range(20):
            live = [buffer for buffer, first, last in lifetimes[:19] if first <= turn <= last]
            used = [place for buffer in live for place in range(offsets[buffer], offsets[buffer] + sizes[buffer])]
            assert len(used) == len(set(used)) and all(place < room for place in used)


def test_results_outlast_later_calls_on_any_thread(model):
    images = [torch.randn(2, 12 + turn % 2, 12, 3) for turn in range(60)]
    expected = [unreplayed(model, image) for image in images]
    with ThreadPoolExecutor(4) as pool:
        assert_same_bits(list(pool.map(model, images)), expected)
    assert layers_run(model, images[0])[1] == 0


def first_conv(model):
    return next(layer for layer in model.modules() if isinstance(layer, nn.Conv2d))


def norm(model):
    return next(layer for layer in model.modules() if isinstance(layer, nn.BatchNorm1d))


EDITS = {
    "a weight": lambda model: first_conv(model).weight.data.mul_(2),
    "a weight through NumPy": lambda model: first_conv(model).bias.numpy().fill(1),
    "a weight's memory": lambda model: setattr(model.head.bias, "data", torch.ones(5)),
    "a weight's strides": lambda model: setattr(first_conv(model).weight, "data", first_conv(model).weight.data.mT),
    "a statistic": lambda model: norm(model).running_mean.add_(1),
    "a new statistic": lambda model: setattr(norm(model), "running_mean", torch.ones(20)),
    "all weights": lambda model: model.load_state_dict({k: 2 * v for k, v in model.state_dict().items()}),
    "no bias": lambda model: setattr(model.head, "bias", None),
    "a setting": lambda model: setattr(model.head, "activation", "hardsigmoid"),
    "a setting of torch's": lambda model: setattr(norm(model), "eps", 3.0),
    "a new head": lambda model: setattr(model, "head", nn.Linear(20, 5).requires_grad_(False).eval()),
    "a hook": lambda model: model.head.register_forward_hook(lambda layer, args, y: y + 1),
    "a hook before": lambda model: model.head.register_forward_pre_hook(lambda layer, args: args[0] + 1),
    "a forward": lambda model: setattr(model.head, "forward", lambda x: x[:, :5]),
    "a class": lambda model: setattr(model.head, "__class__", nn.Identity),
    "pruning": lambda model: prune.l1_unstructured(model.head, "weight", 0.5),
    "a parametrization": lambda model: parametrize.register_parametrization(model.head, "weight", nn.Tanh()),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_takes_effect_at_once(model, edit):
    x = torch.randn(2, 12, 12, 3)
    before = replaying(model, x)(x)["y"]
    EDITS[edit](model)
    results = [model(x) for _ in range(8)]
    assert not torch.equal(results[0]["y"], before)
    assert_same_bits(results, [unreplayed(model, x)] * 8)


def test_a_users_code_runs_in_every_call(model, monkeypatch):
    x, calls = torch.randn(1, 12, 12, 3), []

    def counting(function):
        return lambda *args, **kwargs: calls.append(1) or function(*args, **kwargs)

    def assert_counted():
        calls.clear()
        counts = [model(x) and len(calls) for _ in range(12)]
        assert counts[0] > 0 and counts == [counts[0] * turn for turn in range(1, 13)]

    ops, ignore = helpers_of(model), counting(lambda *args: None)
    for owner, name in ((ops, "mean_of_pixels"), (ops.PackedLinear, "forward"), (nn.BatchNorm1d, "forward")):
        with monkeypatch.context() as patch:
            replaying(model, x)
            patch.setattr(owner, name, counting(getattr(owner, name)))
            assert_counted()
    for register in (nn.modules.module.register_module_forward_hook, model.register_forward_hook):
        del model._replayer
        replaying(model, x)
        with register(ignore):
            assert_counted()


def test_a_weight_that_is_no_parameter_is_followed(model):
    x = torch.randn(2, 12, 12, 3)
    del model.head.bias
    model.head.bias = torch.zeros(5)
    results = [model(x)["y"] for _ in range(8)]
    model.head.bias.add_(1)
    torch.testing.assert_close(model(x)["y"], results[-1] + 1)


def test_a_norm_that_trains_moves_its_statistics_once_a_call(model):
    x = torch.randn(2, 12, 12, 3)
    norm(model)._forward_pre_hooks.clear()  # One of them refuses to train.
    norm(replaying(model, x)).train()
    assert all(layers_run(model, x)[1] for _ in range(8)) and norm(model).num_batches_tracked == 8


def test_gradients_precision_and_transforms_leave_the_replay(model):
    x = torch.randn(2, 12, 12, 3)
    expected = replaying(model, x)(x)["y"]
    assert model(x.clone().requires_grad_())["y"].requires_grad
    with torch.autocast("cpu"):
        assert model(x)["y"].dtype == torch.bfloat16
    with torch.inference_mode():
        assert_same_bits(replaying(model, x)(x)["y"], expected)
    for other in (torch.export.export(model, (x,)).module(), torch.fx.symbolic_trace(model)):
        torch.testing.assert_close(other(x)["y"], expected, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(
        torch.compile(model, backend="eager", fullgraph=True)(x)["y"], expected, rtol=1e-3, atol=1e-3
    )
    assert replaying(model, x).requires_grad_()(x)["y"].requires_grad
    assert replaying(model.requires_grad_(False), x).double()(x)["y"].dtype == torch.float64


def test_copies_replay_their_own_weights_and_a_model_is_freed_at_once(converted):
    x = torch.randn(2, 12, 12, 3)
    model = replaying(copy.deepcopy(converted), x)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.head.bias.add_(1)
        torch.testing.assert_close(replaying(twin, x)(x)["y"], model(x)["y"] + 1)
    gc.collect()
    weight = weakref.ref(model.head.weight)
    del model
    assert weight() is None


@pytest.mark.parametrize(
    ("file", "line"), [("model.py", "        return {"), ("ops.py", "    return x.mean((2, 3), k")]
)
def test_edited_source_is_never_replayed(network, tmp_path, file, line):
    tensorferry.convert(network[1], tmp_path, optimize=True)
    x, text = torch.randn(1, 12, 12, 3), (tmp_path / file).read_text()
    (tmp_path / file).write_text(text, newline="\r\n")
    replaying(import_model(tmp_path, {}).load(), x)
    indent = line.removesuffix(line.lstrip())
    (tmp_path / file).write_text(text.replace(line, f"{indent}torch.calls.append(1)\n{line}"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "calls", [], raising=False)
        edited = import_model(tmp_path, {}).load()
        assert all(layers_run(edited, x)[1] for _ in range(8)) and len(torch.calls) >= 8


def optimized_function(function, folder, specs, **tracked):
    return tensorferry.load(save_function(function, folder, specs, **tracked), optimize=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: tf.cond(x[0] > 0, lambda: x * 2, lambda: y - 1),
        lambda x, y: tf.while_loop(lambda z: z[0] < 3, lambda z: (z + 1,), (x,))[0] + y,
        lambda x, y: tf.reshape(tf.boolean_mask(y, x > 0), [-1, 1]) * tf.cast(tf.size(tf.where(x > 0)), tf.float32),
        lambda x, y: y[: tf.reduce_sum(tf.cast(x > 0, tf.int32))],
        lambda x, y: tf.nn.relu(x) - tf.nn.relu6(y + y),
    ],
)
def test_numbers_that_steer_the_call_and_inputs_that_are_one_tensor(function, tmp_path):
    model = optimized_function(lambda x, y: {"z": function(x, y)}, tmp_path, {"x": [None], "y": [None]})
    x, y = torch.rand(5), torch.randn(5)
    for runs in ([(x, y)] * 5 + [(-x, y), (y, x)], [(x, x)] * 5 + [(x, y)]):
        model = copy.deepcopy(model)
        for given in runs:
            expected = torch.from_numpy(function(*(tf.constant(each.numpy()) for each in given)).numpy())
            torch.testing.assert_close(model(*given)["z"], expected)


def test_state_and_random_numbers_move_on_in_every_call(tmp_path):
    total = tf.Variable(0.0)
    counter = optimized_function(lambda x: {"y": total.assign_add(x)}, tmp_path / "a", {"x": []}, total=total)
    assert [counter(torch.ones(()))["y"].item() for _ in range(6)] == [1, 2, 3, 4, 5, 6]

    def noisy(x):
        noise = tf.random.uniform([4])
        return {"y": tf.cond(x > 0, lambda: noise, lambda: -noise)}

    model, draws = optimized_function(noisy, tmp_path / "b", {"x": []}), []
    for sign in (1, 1, 1, 1, 1, -1):
        torch.manual_seed(0)
        draws.append(model(torch.tensor(float(sign)))["y"].abs())
    assert_same_bits(draws, draws[:1] * 6)


def test_a_stateful_layer_keeps_its_state(tmp_path):
    steps = L.Input((3, 2), batch_size=1)
    original = randomize(tf_keras.Model(steps, L.SimpleRNN(4, stateful=True)(steps)))
    original.save(tmp_path / "model.h5")
    model, x = tensorferry.load(tmp_path / "model.h5", optimize=True), torch.randn(1, 3, 2)
    for _ in range(6):
        torch.testing.assert_close(*model(x).values(), torch.tensor(original(x.numpy()).numpy()))
    assert not hasattr(model, "_replayer")


def test_attention_is_replayed_until_its_guard_objects_and_errors_stay_errors(tmp_path):
    ids = L.Input((None,), dtype="int32")
    x = L.Embedding(9, 8, name="words")(ids)
    original = randomize(tf_keras.Model(ids, L.Dense(8, "gelu")(L.MultiHeadAttention(2, 4)(x, x))))
    model = tensorferry.load(save_serving_only(original, tmp_path), optimize=True)
    model.words.weight[8] = torch.inf
    given = torch.tensor([[1, 2, 3], [4, 5, 6]], dtype=torch.int32)
    assert_matches(replaying(model, given), original, given.numpy())
    assert model(given + 2)["y"].isnan().flatten(1).all(1).tolist() == [False, True]
    with pytest.raises(IndexError):
        replaying(copy.deepcopy(model), given)(given + 9)
