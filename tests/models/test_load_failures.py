import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from mlserver_llm.backends.transformers import sizing
from mlserver_llm.contract import EngineConfig
from mlserver_llm.errors import LoadError
from tests.support.engines import build
from tests.support.models import change_config


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def test_a_missing_tensor_is_named_and_never_made_up(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(LoadError, match=r"lacks the tensor model\.layers\.1\.mlp\.up_proj\.weight"):
        build(folder)


def test_a_truncated_file_is_named(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(LoadError, match=r"model\.safetensors is damaged"):
        build(folder)


def test_remote_code_needs_consent(folder):
    change_config(folder, model_type="novel", auto_map={"AutoConfig": "own.NovelConfig"})
    with pytest.raises(LoadError, match="set `trust_remote_code` to true"):
        build(folder)


def test_an_unknown_load_kwarg_is_named(tiny_llama):
    with pytest.raises(LoadError, match="with `load_kwargs` load_in_3bit"):
        build(tiny_llama, load_kwargs={"load_in_3bit": True})


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu(tiny_llama):
    with pytest.raises(LoadError, match="sees no GPU; set it to 'cpu' or 'auto'"):
        build(tiny_llama, device="cuda")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"max_model_len": 257}, "set it to 256 or less"),
        ({"max_model_len": 200, "kv_tokens": 100}, "set it to 100 or less"),
        ({"kv_tokens": 10**13}, r"free memory holds a KV cache of \d+ tokens"),
    ],
)
def test_a_size_that_cannot_fit_names_one_that_would(tiny_llama, config, message):
    with pytest.raises(LoadError, match=message):
        build(tiny_llama, **config)


def test_a_small_cache_cuts_the_context_with_a_warning(tiny_llama, caplog):
    assert build(tiny_llama, kv_tokens=100)[0].capabilities.max_model_len == 100
    assert "default_generate_kwargs" in caplog.text


def test_the_default_cache_grows_to_a_stated_context_while_memory_lasts():
    room = sizing.Room(default=1600, most=16_000)
    assert sizing.cache_blocks(EngineConfig("m"), 500, 10, room) == 10
    assert sizing.cache_blocks(EngineConfig("m", max_model_len=500), 500, 10, room) == 32
    with pytest.raises(LoadError, match="no memory for a KV cache"):
        sizing.cache_blocks(EngineConfig("m"), 500, 10_000, room)


def test_a_gpu_cache_keeps_to_its_share_and_to_what_is_free(monkeypatch):
    gib = 1 << 30
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 16 * gib)
    for free, expected in [(64, 22), (20, 18)]:
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _, f=free: (f * gib, 80 * gib))
        assert sizing.measure_room(torch.device("cuda"), 0.5).default == expected * gib
