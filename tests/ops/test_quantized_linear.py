import itertools
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import linear, pad

from mlserver_llm.ops.cpu.abi import Epilogue
from mlserver_llm.ops.cpu.library import Kernels
from mlserver_llm.ops.cpu.matrix import BFLOAT16_WITH_ZERO
from mlserver_llm.ops.cpu.memory import Arena
from mlserver_llm.ops.cpu.packing import pack_gated, pack_matrix
from mlserver_llm.ops.quantized import QuantizedWeight, pack
from mlserver_llm.ops.reference import linear as torch_linear
from mlserver_llm.ops.reference import rowwise
from tests.support.kernels import ROWS, apply

CPU = torch.device("cpu")
# outputs, inputs, group size, the scales' dtype, zeros, reordered
LAYOUTS = [
    (1, 1, 32, torch.float16, False, False),
    (7, 33, 32, torch.bfloat16, True, False),
    (32, 256, 128, torch.float16, True, True),
    (65, 200, 64, torch.float32, True, True),
    (64, 257, 257, torch.bfloat16, False, False),
    (48, 96, 64, torch.float32, False, True),
]


def random_weight(bits, outputs, inputs, group_size, dtype, has_zeros, reordered):
    """A quantized weight, and its values worked out one by one."""
    torch.manual_seed(0)
    shape = outputs, -(-inputs // group_size)
    codes = torch.randint(1 << bits, (outputs, inputs))
    scales = (torch.randn(shape) / inputs**0.5 / (1 << bits)).to(dtype)
    zeros = torch.randint(1 << bits, shape).byte() if has_zeros else None
    order = torch.randperm(inputs) if reordered else torch.arange(inputs)
    group = order.argsort() // group_size
    values = (codes - (zeros[:, group] if has_zeros else 1 << bits - 1)) * scales.float()[:, group]
    fields = scales, zeros, bits, inputs, group_size, order if reordered else None
    return QuantizedWeight.of(pack(codes, bits), *fields), values


def as_staged(x, order):
    """Rounded to int8, in groups of 32 stored inputs."""
    order = torch.arange(x.shape[1]) if order is None else order
    groups = pad(x[:, order], (0, -len(order) % 32)).unflatten(1, (-1, 32))
    peaks = groups.abs().amax(2, keepdim=True)
    rounded = (groups * torch.tensor(127.0).div(peaks)).round() * (peaks / 127)
    return rounded.flatten(1)[:, order.argsort()]


@pytest.fixture(params=[4, 8])
def bits(request):
    return request.param


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_matches_torch_under_each_epilogue(kernels, bits, layout):
    arena, (outputs, inputs, *rest) = Arena(), layout
    weight, values = random_weight(bits, 2 * outputs, inputs, *rest)
    bias = torch.randn(2 * outputs)
    plain = pack_matrix(arena, [weight])
    biased = pack_matrix(arena, weight.chunk(2), bias)
    gated = pack_gated(arena, *weight.chunk(2), bias)
    for rows in ROWS:
        x, start = torch.randn(rows, inputs), torch.randn(rows, 2 * outputs)
        product = linear(as_staged(x, weight.order), values)
        for got, expected in [
            (apply(kernels, plain, x), product),
            (apply(kernels, biased, x, Epilogue.ADD, start), start + product + bias),
            (
                apply(kernels, gated, x, Epilogue.SWIGLU),
                rowwise.activate_and_multiply(product + bias, "silu"),
            ),
        ]:
            torch.testing.assert_close(got, expected, atol=2e-5, rtol=2e-5)


def test_a_norm_follows_the_reordered_inputs(kernels):
    arena, (weight, values) = Arena(), random_weight(4, *LAYOUTS[2])
    x, norm = torch.randn(5, 256), torch.randn(256)
    got = apply(kernels, pack_matrix(arena, [weight]), x, norm=norm, epsilon=1e-4)
    expected = linear(rowwise.rms_norm(x, norm, 1e-4), values)
    assert (got - expected).norm() < 0.02 * expected.norm()


def test_the_largest_codes_and_inputs_of_any_signs_overflow_nothing(kernels, bits):
    top, middle = (1 << bits) - 1, 1 << bits - 1
    codes = torch.tensor(list(itertools.product([0, top], repeat=4))).repeat(1, 16)
    arena, weight = Arena(), QuantizedWeight(pack(codes, bits), torch.ones(16, 1), bits, 64, 64)
    x = torch.tensor(list(itertools.product([-127.0, 0, 127], repeat=4))).repeat(1, 16)
    got = apply(kernels, pack_matrix(arena, [weight]), x)
    assert got.equal(linear(x, (codes - middle).float()))


def test_an_outlier_harms_only_its_own_group_and_a_nan_is_not_hidden(kernels):
    codes = torch.tensor([[128] * 32 + [129] * 32])
    arena, weight = Arena(), QuantizedWeight(pack(codes, 8), torch.ones(1, 1), 8, 64, 64)
    x = torch.ones(3, 64)
    x[:, 0] = torch.tensor([1, 1e6, torch.nan])
    got = apply(kernels, pack_matrix(arena, [weight]), x)
    torch.testing.assert_close(got[:, 0], torch.tensor([32, 32, torch.nan]), equal_nan=True)


@pytest.mark.parametrize(
    "layout", [(64, torch.bfloat16, False, False), (32, torch.float32, True, True)], ids=str
)
def test_beside_8_bits_a_few_outliers_cost_the_other_inputs_nothing(kernels, layout):
    arena, (weight, values) = Arena(), random_weight(8, 70, 1000, *layout)
    matrix, x = pack_matrix(arena, [weight]), torch.randn(13, 1000)
    # Neighbours, one that hides the rest, and one in the short last group; not in every row.
    x[::2, [40, 41, 500]], x[::3, 999] = torch.tensor([300.0, -200, 2e4]), -100
    for norm in (None, torch.rand(1000) + 0.5):
        got = apply(kernels, matrix, x, norm=norm)
        scales = 1 if norm is None else norm * x.square().mean(1, True).rsqrt()
        ordinary = linear(x.clamp(-5, 5) * scales, values).norm(dim=1)
        assert ((got - linear(x * scales, values)).norm(dim=1) < 0.01 * ordinary).all()
        assert torch.cat([apply(kernels, matrix, row, norm=norm) for row in x.split(1)]).equal(got)


def test_a_row_of_nothing_but_outliers_is_still_right(kernels):
    arena, (weight, values) = Arena(), random_weight(8, 32, 960, 32, torch.bfloat16, False, False)
    x = torch.zeros(3, 960)
    x[0, ::32], x[1, 77] = 4.0 ** torch.arange(30), 1
    got = apply(kernels, pack_matrix(arena, [weight]), x)
    torch.testing.assert_close(got, linear(x, values), atol=0, rtol=1e-3)


@pytest.mark.parametrize(
    ("dtype", "scale", "fits"),
    [
        (torch.bfloat16, 2**-31, True),
        (torch.float16, 1.9921875, True),
        (torch.bfloat16, 2**-32, False),
        (torch.bfloat16, 2, False),
        (torch.bfloat16, -1, False),
        (torch.float16, 1 + 2**-10, False),
    ],
)
def test_zeros_share_their_scales_bits_where_nothing_is_lost(kernels, dtype, scale, fits):
    arena, (weight, _) = Arena(), random_weight(4, 40, 200, 32, torch.bfloat16, True, False)
    weight = replace(weight, scales=(weight.scales.abs() + 1e-3).to(dtype))
    weight.scales[3] = scale
    matrix, x = pack_matrix(arena, [weight]), torch.randn(7, 200)
    assert (matrix.scale_format == BFLOAT16_WITH_ZERO) == fits
    expected = linear(as_staged(x, None), weight.dequantize(torch.float32))
    assert ((apply(kernels, matrix, x) - expected).norm(dim=0) < 1e-5 * expected.norm(dim=0)).all()


@pytest.mark.parametrize("has_zeros", [False, True])
def test_a_row_gets_the_same_bits_in_any_batch_on_any_threads(kernels, isa, bits, has_zeros):
    arena, (weight, _) = Arena(), random_weight(bits, 70, 9000, 64, torch.half, has_zeros, False)
    matrix = pack_matrix(arena, [weight])
    x = torch.randn(150, 9000)  # more than one block of rows
    together, single_thread = apply(kernels, matrix, x), Kernels(isa, threads=1)
    for rows in ROWS:
        assert apply(single_thread, matrix, x[-rows:]).equal(together[-rows:])


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_torch_dequantizes_exactly(bits, layout):
    weight, values = random_weight(bits, *layout)
    x, bias = torch.randn(3, weight.inputs), torch.randn(len(weight))
    layer = torch_linear.prepare(weight, bias, torch.float32, CPU)
    torch.testing.assert_close(layer(x), linear(x, values, bias))


@pytest.mark.parametrize("group_size", [32, 64, 128])
def test_torchs_int4_kernel_takes_bfloat16_layers(monkeypatch, group_size):
    weight, values = random_weight(4, 48, 384, group_size, torch.bfloat16, True, True)
    layer = torch_linear.prepare(weight, None, torch.bfloat16, CPU)
    monkeypatch.delattr(QuantizedWeight, "dequantize")
    x = torch.randn(3, 384).bfloat16()
    expected = linear(x.float(), values)
    assert (layer(x) - expected).norm() < 0.02 * expected.norm()


def test_an_int4_kernel_that_answers_wrongly_is_not_used(monkeypatch, caplog):
    real = torch._weight_int4pack_mm_for_cpu
    monkeypatch.setattr(torch, "_weight_int4pack_mm_for_cpu", lambda *a: real(*a).flip(1))
    monkeypatch.setattr(
        torch_linear, "_int4_kernel_works", torch_linear._int4_kernel_works.__wrapped__
    )
    weight, values = random_weight(4, 48, 128, 32, torch.bfloat16, True, False)
    x = torch.randn(3, 128).bfloat16()
    got = torch_linear.prepare(weight, None, torch.bfloat16, CPU)(x)
    assert got.equal(linear(x, values.bfloat16()))
    assert "int4 kernel is not used" in caplog.text
