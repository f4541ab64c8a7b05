"""Our settings as DeepGPU-LLM's levels, over its stand-in."""

import pytest

from mlserver_llm.errors import LoadError
from tests.backends.subjects import save_converted


@pytest.fixture
def deepgpu(vendor):
    return vendor("deepgpu")


@pytest.mark.parametrize(
    ("settings", "levels"),
    [
        ({}, (0, 0)),
        ({"quantization": "int8", "kv_cache_dtype": "int8"}, (1, 1)),
        ({"quantization": "int4", "kv_cache_dtype": "k8v4"}, (3, 2)),
        (
            {"quantization": "fp8", "kv_cache_dtype": "int4", "load_kwargs": {"data_set": "d"}},
            (5, 3),
        ),
    ],
    ids=str,
)
def test_precision_and_cache_levels(deepgpu, settings, levels):
    deepgpu.build(**settings)
    [arguments] = deepgpu.calls("deepgpu_model")
    assert (arguments["precision"], arguments["kv_cache_quant_level"]) == levels


def test_refusals(deepgpu, wired, tmp_path):
    converted = save_converted(tmp_path / "converted", wired, 2)
    with pytest.raises(LoadError, match="converted for 2 GPUs"):
        deepgpu.build(model=converted, tensor_parallel_size=4)
    with pytest.raises(LoadError, match="data_set"):
        deepgpu.build(quantization="fp8")
    with pytest.raises(LoadError, match="`max_num_batched_tokens`"):
        deepgpu.build(max_model_len=100, max_num_batched_tokens=99)
