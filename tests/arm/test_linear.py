"""Arm's linear layers give the bits that x86's do."""

from dataclasses import replace

import pytest
import torch

from mlserver_llm.ops.cpu.abi import Epilogue
from mlserver_llm.ops.cpu.library import Kernels
from mlserver_llm.ops.cpu.memory import Arena
from mlserver_llm.ops.cpu.packing import pack_gated, pack_matrix
from tests.ops import test_codebook_linear as codebook_tests
from tests.ops import test_quantized_linear as integer_tests
from tests.support.codebooks import CASES, random_codebook_weight
from tests.support.kernels import apply

pytestmark = pytest.mark.arm
ROWS = [1, 2, 3, 4, 5, 6, 13]  # every height of tile, and several tiles


@pytest.fixture(scope="module")
def x86():
    return Kernels("avx2", threads=1)


def assert_same_bits(kernels, x86, weight, inputs, weight_on_x86=None):
    arena, bias = Arena(), torch.randn(len(weight))
    for pack, epilogue in [
        (lambda one: pack_matrix(arena, [one], bias), Epilogue.STORE),
        (lambda one: pack_gated(arena, *one.chunk(2), bias), Epilogue.SWIGLU),
    ]:
        ours, theirs = pack(weight), pack(weight if weight_on_x86 is None else weight_on_x86)
        for rows in ROWS:
            x = torch.randn(rows, inputs)
            x[::2, ::97] *= 50  # outliers, which stay floats beside 8-bit weights
            assert apply(kernels, ours, x, epilogue).equal(apply(x86, theirs, x, epilogue))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_floats(kernels, x86, dtype):
    assert_same_bits(kernels, x86, torch.randn(70, 131).to(dtype) / 11, 131)


@pytest.mark.parametrize("rounds_inputs", [True, False])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("layout", integer_tests.LAYOUTS, ids=str)
def test_integers(kernels, x86, bits, layout, rounds_inputs):
    weight, _ = integer_tests.random_weight(bits, 2 * layout[0], *layout[1:])
    assert_same_bits(kernels, x86, replace(weight, rounds_inputs=rounds_inputs), weight.inputs)


def test_zeros_that_share_their_scales_bits(kernels, x86):
    weight, _ = integer_tests.random_weight(4, 40, 200, 32, torch.bfloat16, True, False)
    assert_same_bits(kernels, x86, replace(weight, scales=weight.scales.abs() + 1e-3), 200)


@pytest.mark.parametrize("rounds_inputs", [True, False])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_codebooks(kernels, x86, case, rounds_inputs):
    weight = replace(random_codebook_weight(*case), rounds_inputs=rounds_inputs)
    # Without dot products, codes are always widened.
    on_x86 = replace(weight, rounds_inputs=False) if kernels.isa == "portable" else weight
    assert_same_bits(kernels, x86, weight, weight.inputs, on_x86)


def test_the_largest_values_overflow_nothing_and_a_nan_is_not_hidden(kernels):
    for bits in (4, 8):
        integer_tests.test_the_largest_codes_and_inputs_of_any_signs_overflow_nothing(kernels, bits)
    integer_tests.test_an_outlier_harms_only_its_own_group_and_a_nan_is_not_hidden(kernels)
    codebook_tests.test_the_largest_codes_and_inputs_overflow_nothing_and_a_nan_is_not_hidden(
        kernels
    )
