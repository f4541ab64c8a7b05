"""How settings and failures cross to vLLM, over its stand-in."""

import os
import shutil

import pytest

from mlserver_llm.errors import LoadError
from tests.support import stand_ins
from tests.support.models import change_config
from tests.support.server import completion, write_settings


@pytest.fixture
def vllm(vendor):
    return vendor("vllm")


def test_settings_become_engine_arguments(vllm):
    vllm.build(
        dtype="half",
        quantization="nf4",
        kv_cache_dtype="fp8",
        max_tokens=1000,
        max_model_len=500,
        enable_prefix_caching=False,
        gpu_memory_utilization=0.3,
        tensor_parallel_size=8,
        pipeline_parallel_size=2,
        load_kwargs={"distributed_executor_backend": "ray", "token": "t"},
    )
    [arguments] = vllm.calls("AsyncLLM")
    expected = {
        "dtype": "float16",
        "quantization": "bitsandbytes",
        "kv_cache_dtype": "fp8",
        "block_size": 16,
        "num_gpu_blocks_override": 64,
        "max_model_len": 500,
        "enable_prefix_caching": False,
        "gpu_memory_utilization": 0.3,
        "tensor_parallel_size": 8,
        "pipeline_parallel_size": 2,
        "distributed_executor_backend": "ray",
        "hf_token": "t",
    }
    assert {key: arguments[key] for key in expected} == expected


@pytest.mark.parametrize("method", ["awq", "gptq"])
def test_a_stored_format_is_left_for_vllm_to_find(vllm, wired, tmp_path, monkeypatch, method):
    folder = shutil.copytree(wired, tmp_path / "quantized")
    change_config(folder, quantization_config={"quant_method": method})
    load = __import__("stand_in").load
    monkeypatch.setattr("stand_in.load", lambda _: load(wired))
    vllm.build(model=str(folder), quantization=method)
    assert vllm.calls("AsyncLLM")[0]["quantization"] is None


def test_speculation_rules_out_what_vllm_would_drop(vllm, draft):
    engine = vllm.build(speculative={"method": "draft", "model": str(draft), "num_tokens": 3})
    [arguments] = vllm.calls("AsyncLLM")
    assert arguments["speculative_config"] == {"model": str(draft), "num_speculative_tokens": 3}
    assert "logit_bias" in engine.capabilities.unsupported_options


def test_a_device_number_counts_among_the_visible_gpus(vllm, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    vllm.build(device="cuda:1", tensor_parallel_size=2)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "5,6"
    with pytest.raises(LoadError, match="`device` is 'cuda:2'"):
        vllm.build(device="cuda:2")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    with pytest.raises(LoadError, match="2 are visible"):
        vllm.build(device="cuda:2")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantization": "awq"}, "`quantization` is 'awq', but"),
        ({"quantization": "int4"}, "`quantization` set to 'int4'"),
        ({"kv_cache_dtype": "int8"}, "`kv_cache_dtype` set to 'int8'"),
        ({"device": "cpu"}, "`device` is 'cpu'"),
        ({"load_kwargs": {"max_logprob": 5}}, "did you mean `max_logprobs`"),
        ({"max_num_seqs": 4, "load_kwargs": {"max_num_seqs": 8}}, "`max_num_seqs` to 8"),
    ],
    ids=str,
)
def test_refusals(vllm, settings, message):
    with pytest.raises(LoadError, match=message):
        vllm.build(**settings)


@pytest.mark.slow
def test_an_engine_that_dies_behind_its_worker_is_restarted(server, root, wired, tmp_path):
    settings = {"model": str(wired), "python": stand_ins.interpreter("vllm", tmp_path)}
    write_settings(root / "dying", settings, backend="vllm")
    server.load("dying").raise_for_status()
    failure = server.http.post("/v1/completions", json={"model": "dying", "prompt": [257]})
    assert (failure.status_code, "engine has died" in failure.text) == (500, True)
    assert "ran alone" in failure.text
    assert server.post("dying", completion("a", max_tokens=2)).status_code == 200
    server.unload("dying")
