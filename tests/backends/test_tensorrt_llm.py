"""Which of TensorRT-LLM's classes gets a model, and with what, over its stand-in."""

import json
import shutil
import sys

import pytest

from mlserver_llm.errors import LoadError
from tests.backends.subjects import save_engine


@pytest.fixture
def trt(vendor):
    return vendor("tensorrt_llm")


def test_a_checkpoint_runs_as_it_is(trt):
    trt.build(
        kv_cache_dtype="fp8",
        max_tokens=4096,
        gpu_memory_utilization=0.5,
        tensor_parallel_size=2,
        load_kwargs={"kv_cache_config": {"max_attention_window": [512]}},
    )
    [arguments] = trt.calls("LLM")
    assert (arguments["tensor_parallel_size"], arguments["max_seq_len"]) == (2, 4096)
    assert vars(arguments["kv_cache_config"]) == {
        "free_gpu_memory_fraction": 0.5,
        "max_tokens": 4096,
        "max_attention_window": [512],
        "enable_block_reuse": True,
        "dtype": "fp8",
    }


@pytest.mark.parametrize(
    ("name", "algorithm"), [("int8", "W8A16"), ("int4", "W4A16"), ("fp8", "FP8")]
)
def test_quantization_builds_an_engine_once(trt, name, algorithm):
    for _ in range(2):
        trt.build(quantization=name, kv_cache_dtype="fp8")
    built, loaded = trt.calls("engine LLM")
    assert built["quant_config"].quant_algo.name == algorithm
    assert built["quant_config"].kv_cache_quant_algo.name == "FP8"
    assert "assets" in loaded["model"]


def test_a_model_optimizer_checkpoint_needs_no_engine(trt, wired, tmp_path):
    folder = shutil.copytree(wired, tmp_path / "fp8")
    (folder / "hf_quant_config.json").write_text(
        json.dumps({"quantization": {"quant_algo": "FP8"}})
    )
    trt.build(model=str(folder), quantization="fp8")
    assert (len(trt.calls("LLM")), trt.calls("engine LLM")) == (1, [])
    with pytest.raises(LoadError, match="already quantized as FP8"):
        trt.build(model=str(folder), quantization="int4")


def test_a_release_without_engines_says_what_to_use(trt, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt_llm._tensorrt_engine", None)
    with pytest.raises(LoadError, match=r"`quantization`.*Model Optimizer"):
        trt.build(quantization="int8")


@pytest.mark.parametrize(
    "wrong",
    [
        {"tensor_parallel_size": 4},
        {"quantization": "fp8"},
        {"dtype": "bfloat16"},
        {"max_num_seqs": 9},
        {"max_model_len": 101},
    ],
    ids=str,
)
def test_a_prebuilt_engine_refuses_what_it_was_not_built_for(trt, wired, tmp_path, wrong):
    engine = save_engine(tmp_path / "engine", wired, max_seq_len=100)
    assert trt.build(**engine, tensor_parallel_size=2).capabilities.max_model_len == 100
    with pytest.raises(LoadError, match=f"`{next(iter(wrong))}`"):
        trt.build(**engine, **wrong)
