"""Every fast kernel gives what torch's ordinary functions give in float64."""

import copy
import math
import platform
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.nn.utils import parametrize, prune

from tensorferry import debug
from tensorferry.runtime.common.pooling import max_pool
from tensorferry.runtime.cpu import compiler
from tensorferry.runtime.fast import compiled_kernels, fast_layers, kernel_library, repeated_calls, timing
from tensorferry.runtime.fast.fast_gru import PackedGRU
from tensorferry.runtime.fast.fast_layers import PackedConv2d, PackedLinear, fast_max_pool, mean_of_pixels
from tensorferry.runtime.fast.fast_quantized import PackedQuantizedConv2d, PackedQuantizedLinear
from tensorferry.runtime.fast.kernels import KERNELS, add_and_activate, padded_conv2d
from tensorferry.runtime.fast.layer_work import FUSED_ACTIVATIONS, LayerWork, Window
from tensorferry.runtime.tflite.quantized_layers import QuantizedConv2d, QuantizedLinear

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="kernels are compiled only on Linux")


def drawn_window(draw, dilates=True):
    def pair(low, high):
        return draw.randint(low, high), draw.randint(low, high)

    if draw.random() < 0.25:
        return Window()
    return Window(pair(1, 4), pair(1, 3), pair(1, 2) if dilates else (1, 1), (pair(0, 3), pair(0, 3)))


def drawn_work(draw):
    channels, outputs = (draw.choice([1, 3, 8, 17, 40, 64, 90]) for _ in range(2))
    if draw.random() < 0.25:
        channels = draw.choice([channels, 700])
        window, groups, shape = None, 1, (*draw.choice([(), (1,), (5,), (3, 70)]), channels)
        weight = torch.randn(outputs, channels)
    else:
        window, groups = drawn_window(draw), draw.choice([1, 1, channels])
        outputs = outputs if groups == 1 else channels * draw.choice([1, 1, 2])
        shape = (draw.randint(1, 3), channels, draw.randint(7, 13), draw.randint(7, 13))
        weight = torch.randn(outputs, channels // groups, *window.kernel)
    bias = draw.choice([None, torch.randn(outputs)])
    return LayerWork(weight, bias, draw.choice(list(FUSED_ACTIVATIONS)), window, groups, shape, {})


def drawn_input(draw, shape):
    x = torch.randn(shape)
    if draw.random() < 0.3:
        x.view(-1)[draw.randrange(x.numel())] = draw.choice([math.nan, math.inf, -math.inf])
    return x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 and draw.random() < 0.7 else x


def assert_right(prepare, cases):
    draw, count = random.Random(0), 0
    for _ in range(cases):
        work = drawn_work(draw)
        x, residual = drawn_input(draw, work.shape), draw.choice([None, drawn_input(draw, work.result_shape())])
        if kernel := prepare(work):
            operands = x.double(), work.weight.double(), None if work.bias is None else work.bias.double()
            exact = padded_conv2d(*operands, work.window, work.groups) if work.window else F.linear(*operands)
            expected = add_and_activate(exact.float(), residual, work.activation)
            torch.testing.assert_close(kernel(x, residual), expected, rtol=1e-4, atol=2e-4, equal_nan=True)
            count += 1
    assert count > cases // 20


@pytest.mark.parametrize("name", ["onednn", "matmul", "torch", pytest.param("compiled", marks=on_linux)])
def test_each_kernel_at_any_size_with_odd_numbers_in_their_places(name):
    assert_right(KERNELS[name], 300 if name == "compiled" else 100)


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize(("lanes", "vectors"), [(4, 2), (4, 4), (16, 4)])
def test_the_vector_widths_of_other_processors(lanes, vectors, monkeypatch):
    library = kernel_library.built_library(torch.float32, lanes, vectors, "")
    monkeypatch.setattr(compiled_kernels, "kernel_library", lambda dtype: library)
    assert_right(KERNELS["compiled"], 300)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or platform.machine() != "x86_64", reason="needs a compiler for x86")
@pytest.mark.parametrize("unit", ["AVX2", "AVX512"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_the_source_builds_for_each_vector_unit(unit, dtype):
    assert kernel_library.built_library(dtype, *kernel_library._VECTOR_UNITS[unit])


@on_linux
def test_a_long_sum_of_like_numbers_stays_accurate_on_any_number_of_threads():
    weight, x = torch.full((40, 100_000), 0.1), torch.full((7, 100_000), 1.1)
    kernel, threads = KERNELS["compiled"](LayerWork(weight, None, None, None, 1, x.shape, {})), torch.get_num_threads()
    results = []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(kernel(x, None))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)
    torch.testing.assert_close(results[0], torch.full((7, 40), 11_000.0), rtol=2e-5, atol=0)


def test_an_infinite_weight_meets_the_padding():
    layer = PackedConv2d(16, 16, 3, padding=1, groups=16).requires_grad_(False)
    layer.times_kernels, layer.weight[3, 0, 0, 0] = False, math.inf
    x = torch.rand(1, 16, 5, 5)
    torch.testing.assert_close(layer(x), layer.plain(x), equal_nan=True)


def test_max_pools():
    draw = random.Random(0)
    for _ in range(100):
        kernel, stride, _, padding = drawn_window(draw, dilates=False)
        x = drawn_input(draw, (2, draw.choice([3, 16, 43]), draw.randint(4, 9), draw.randint(4, 9)))
        settings = (kernel, stride, draw.choice(["same", padding]))
        torch.testing.assert_close(fast_max_pool(x, *settings), max_pool(x, *settings), rtol=0, atol=0, equal_nan=True)


@on_linux
def test_a_gru_at_any_size_and_scale_and_after_a_change():
    draw = random.Random(0)
    for _ in range(60):
        inputs, width, steps, batch = (
            draw.randint(1, 9),
            draw.choice([3, 16, 37, 90]),
            draw.randint(1, 6),
            draw.randint(1, 9),
        )
        layer = PackedGRU(inputs, width, bias=draw.random() < 0.5, batch_first=draw.random() < 0.5).requires_grad_(
            False
        )
        scale = draw.choice([1e-6, 1, 30, 300])
        x = drawn_input(draw, (steps, batch, inputs)).transpose(0, int(layer.batch_first)) * scale
        start = draw.choice([None, drawn_input(draw, (1, batch, width)) * min(scale, 1)])
        for _ in range(2):
            exact = copy.deepcopy(layer).double()(x.double(), None if start is None else start.double())
            slack = 3e-6 * (max(scale, 1) if layer.bias else scale)
            torch.testing.assert_close(layer(x, start), exact, rtol=1e-5, atol=slack, equal_nan=True, check_dtype=False)
            assert width < 16 or all(layer._watched.kernels.values())
            layer.weight_hh_l0.data.mul_(0.5)
    layer = PackedGRU(4, 16).requires_grad_(False)
    assert layer(torch.ones(5, 4))[0].shape == (5, 16) and layer(torch.ones(5, 2, 4).requires_grad_())[0].requires_grad
    for given in ((torch.ones(5, 2, 3),), (torch.ones(5, 2, 4), torch.ones(1, 3, 16))):
        with pytest.raises(RuntimeError):
            layer(*given)


def test_means_of_pixels():
    draw = random.Random(0)
    for _ in range(100):
        sizes = draw.randint(0, 3), draw.choice([3, 16, 43, 150]), draw.randint(1, 30), draw.randint(1, 30)
        x, keepdim = drawn_input(draw, sizes) + 9 if sizes[0] else torch.ones(sizes), draw.random() < 0.5
        expected = x.double().mean((2, 3), keepdim).float()
        torch.testing.assert_close(mean_of_pixels(x, keepdim), expected, rtol=1e-6, atol=0, equal_nan=True)
    flat = torch.full((1, 1000, 1000, 16), 0.1).permute(0, 3, 1, 2)
    torch.testing.assert_close(mean_of_pixels(flat), torch.full((1, 16), 0.1), rtol=5e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_quantized_layers_give_the_same_integers(dtype):
    draw, ends = random.Random(0), torch.iinfo(dtype)
    for _ in range(60):
        work = drawn_work(draw)
        options = {"activation": draw.choice([None, "relu", "relu6"]), "dtype": dtype}
        if work.window:
            kinds, sizes = (QuantizedConv2d, PackedQuantizedConv2d), (work.shape[1], len(work.weight))
            options |= {"kernel_size": work.window.kernel, "stride": work.window.stride, "groups": work.groups}
            options |= {"dilation": work.window.dilation, "padding": draw.choice(["same", "valid"])}
        else:
            kinds, sizes = (QuantizedLinear, PackedQuantizedLinear), work.weight.shape[::-1]
        plain, fast = (kind(*sizes, **options) for kind in kinds)
        x = torch.randint(ends.min, ends.max + 1, work.shape, dtype=dtype)
        for scale in (draw.choice([1e-3, 1e-2]), 2.0):  # The second set of weights replaces one that is packed.
            plain.weight.random_(-128, 128), plain.bias.random_(-9999, 9999), plain.weight_zero_point.random_(-9, 9)
            plain.weight_scale.uniform_(0, scale), plain.scales.uniform_(0.02, 0.1), plain.zero_points.random_(0, 100)
            fast.load_state_dict(plain.state_dict())
            assert torch.equal(fast(x), plain(x))
        assert_stays_prepared(fast, x)


def assert_stays_prepared(layer, x):
    watched = layer._watched
    layer(x)
    assert watched is not None and layer._watched is watched


@pytest.mark.parametrize("name", ["onednn", "matmul", "torch", pytest.param("compiled", marks=on_linux)])
def test_a_kernel_is_kept_until_a_weight_or_a_setting_changes(name, monkeypatch):
    monkeypatch.setattr(fast_layers, "fastest_kernel", lambda *_: name)
    layer, x = PackedConv2d(8, 8, 1).requires_grad_(False), torch.randn(2, 8, 5, 5)
    changes = [
        lambda: None,
        lambda: layer.weight.data.mul_(2),
        lambda: layer.bias.data.add_(1),
        lambda: layer.bias.numpy().fill(3),
        lambda: layer.bias.numpy().fill(4),
        lambda: setattr(layer, "bias", None),
        lambda: setattr(layer, "activation", "relu"),
        lambda: setattr(layer, "stride", (2, 2)),
    ]
    for turn, change in enumerate(changes):
        change()
        for _ in range(4):
            torch.testing.assert_close(layer(x), add_and_activate(layer.plain(x.clone()), None, layer.activation))
        if turn == 0:
            layer(x)
            assert_stays_prepared(layer, x)
            assert list(layer.plan.values()) == [name]


def in_its_stride(layer, *inputs):
    for _ in range(3):
        layer(*inputs)
    return layer


def test_a_repeated_call_skips_the_checks_and_any_other_takes_them(monkeypatch):
    layer, x, residual = PackedLinear(4, 4).requires_grad_(False), torch.randn(4, 4), torch.randn(4, 4)
    in_its_stride(layer, x, residual)
    with monkeypatch.context() as patch:
        patch.setattr(fast_layers, "is_unobserved", None)
        torch.testing.assert_close(layer(2 * x, x), layer.plain(2 * x) + x)
    for given, added in ((x, None), (x, x), (x.T, residual), (x[:3], residual[:3]), (x, residual[0]), (x, x.double())):
        expected = layer.plain(given) + (0 if added is None else added)
        torch.testing.assert_close(in_its_stride(layer, x, residual)(given, added), expected)
    assert in_its_stride(layer, x)(x.clone().requires_grad_()).requires_grad
    with torch.no_grad():
        in_its_stride(layer, learning := x.clone().requires_grad_())
    assert layer(learning).requires_grad
    assert in_its_stride(layer, x).requires_grad_()(x).requires_grad


def test_a_repeated_call_follows_weights_that_are_put_in_by_any_means():
    x, rows = torch.randn(3, 4), torch.randn(5, 4)
    changes = [
        lambda layer: setattr(layer.weight, "data", layer.weight.data.T),
        lambda layer: setattr(layer.weight, "data", layer.weight.data.as_strided((4, 4), (4, 1), 4)),
        lambda layer: layer._parameters.update(bias=None),
        lambda layer: layer._parameters.update(weight=torch.randn(4, 4)),
        lambda layer: parametrize.register_parametrization(layer, "bias", torch.nn.Tanh()),
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ]
    for change in changes:
        layer = PackedLinear(4, 4).requires_grad_(False)
        layer.weight.data = rows.clone()[:4]
        before = in_its_stride(layer, x)(x)
        change(layer)
        torch.testing.assert_close(layer(x), layer.plain(x))
        assert not torch.allclose(layer(x), before)


def test_a_torch_without_native_guards_takes_the_checks_each_time(monkeypatch):
    monkeypatch.setattr(repeated_calls, "TENSOR_GUARDS", None)
    layer, x = PackedLinear(4, 4).requires_grad_(False), torch.randn(3, 4)
    torch.testing.assert_close(in_its_stride(layer, x)(x), layer.plain(x))


def test_the_clearly_faster_kernel_is_chosen_once_for_like_sizes(monkeypatch):
    clock, calls = [0.0], []

    def taking(name, seconds):
        def run(x, residual):
            clock[0] += seconds
            calls.append(name)

        return lambda work: run

    monkeypatch.setattr(timing, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(timing, "_FASTEST", {})
    monkeypatch.setattr(timing, "KERNELS", {n: taking(n, s) for n, s in {"a": 2e-3, "b": 1e-3, "c": 0.95e-3}.items()})
    for rows in (20, 31):
        calls.clear()
        work = LayerWork(torch.ones(4, 4), None, None, None, 1, (rows, 4), {})
        assert timing.fastest_kernel(work, torch.ones(rows, 4), None) == "b"
        assert bool(calls) == (rows == 20)


def test_deterministic_mode_times_nothing(monkeypatch):
    monkeypatch.setattr(fast_layers, "fastest_kernel", None)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    layer, x = PackedLinear(24, 10).requires_grad_(False), torch.randn(3, 24)
    torch.testing.assert_close(layer(x), layer.plain(x))


def test_whatever_watches_or_transforms_torchs_calls_sees_the_work():
    layer, x = PackedLinear(4, 4, bias=False).requires_grad_(False), torch.randn(3, 2, 4)
    expected = in_its_stride(layer, x)(x)
    torch.testing.assert_close(torch.vmap(layer)(x), expected)
    torch.testing.assert_close(torch.vmap(layer)(x[None])[0], expected)
    torch.testing.assert_close(torch.jit.trace(layer, x)(2 * x), 2 * expected)
    torch.testing.assert_close(layer(torch._neg_view(x)), -expected)
    with forward_ad.dual_level():
        torch.testing.assert_close(forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x))).tangent, expected)
    with torch.autocast("cpu"):
        assert layer(x).dtype == torch.bfloat16
    layer.weight.fill_(3e38)
    in_its_stride(layer, x)
    with pytest.raises(debug.NonFiniteError, match="mm"), debug.watch(layer, raise_at_once=True):
        layer(x.abs() + 1)


def test_odd_inputs_go_as_in_torchs_own_layers():
    linear, conv = (layer.requires_grad_(False) for layer in (PackedLinear(24, 10), PackedConv2d(4, 4, 3)))
    for x in (torch.randn(24), torch.randn(0, 24), torch.randn(3, 24, 50).mT, torch.randn(1, 1).expand(5, 24)):
        torch.testing.assert_close(linear(x), linear.plain(x))
    for x in (torch.randn(4, 5, 5), torch.randn(0, 4, 5, 5)):
        torch.testing.assert_close(conv(x), conv.plain(x))
    x, wider = torch.randn(1, 24), torch.randn(3, 10)
    torch.testing.assert_close(linear(x, residual=wider), linear.plain(x) + wider)
    for layer, shape in ((conv, (1, 4, 2, 2)), (conv, (1, 8, 5, 5)), (conv, (4,)), (linear, (2, 8)), (linear, ())):
        with pytest.raises(RuntimeError):
            layer(torch.ones(shape))


def test_threads_share_a_layer():
    layer = PackedConv2d(16, 16, 3, padding=1).requires_grad_(False)
    images = [torch.randn(1, 16, 5 + turn % 4, 20) for turn in range(40)]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(layer, images)), [layer.plain(image) for image in images])


@on_linux
def test_a_damaged_or_unwritable_cache_costs_only_a_build(tmp_path, monkeypatch):
    source = "int run(void) { return 7; }"
    kept = tmp_path / "damaged.so"
    kept.write_text("no library")
    for path in (kept, kept / "below a file.so", None):
        assert compiler._load_or_build(path, source, "-shared -fPIC").run() == 7
    monkeypatch.setenv("CC", "false")
    assert compiler._load_or_build(kept, source, "-shared -fPIC").run() == 7
    assert compiler._load_or_build(tmp_path / "new.so", source, "-shared -fPIC") is None
