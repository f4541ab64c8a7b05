"""Fake CUDA tensors have no data, but refuse to mix with CPU tensors or be read by the host."""

import pytest
import torch
from safetensors.torch import load_file
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from mlserver_llm.engine.sampler import sample
from mlserver_llm.engine.sequence import Sequence
from mlserver_llm.kernels import reference
from mlserver_llm.kernels.batch import Chunk
from mlserver_llm.models.hooked import HookedModel
from mlserver_llm.models.tuned.config import read_config
from mlserver_llm.models.tuned.torch_decoder import TorchDecoder
from mlserver_llm.models.tuned.weights import Weights
from tests.support.engines import job
from tests.support.models import VOCAB, save_tiny, tiny_config

CUDA = torch.device("cuda", 0)
BATCH = [Chunk([5] * 20, 0, [0, 1]), Chunk([6], 17, [2, 3]), Chunk([7], 3, [4])]


def fake_mode():
    return FakeTensorMode(allow_non_fake_inputs=True)


class IndexOnMeta(TorchFunctionMode):
    """transformers indexes with brackets, which a CPU build of torch refuses for CUDA tensors."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function not in (torch.Tensor.__getitem__, torch.Tensor.contiguous):
            return function(*args, **kwargs or {})
        device = args[0].device

        def on_meta(tensor):
            assert tensor.device == device
            return tensor.to("meta")

        return function(*tree_map_only(torch.Tensor, on_meta, args)).to(device)


def test_fake_tensors_catch_a_misplaced_one():
    with fake_mode(), pytest.raises(RuntimeError, match="device"):
        torch.ones(3).to(CUDA) + torch.ones(3)


def test_the_tuned_decoder_stays_on_the_device(tmp_path, monkeypatch):
    config = tiny_config("qwen3", head_dim=16, attention_bias=True)
    save_tiny(tmp_path, config, torch.bfloat16)
    decoder_config = read_config(config)
    weights = Weights(decoder_config, [tmp_path / "model.safetensors"], torch.bfloat16)
    # safetensors can't open a file while tensors are fake.
    monkeypatch.setattr(weights, "_read", load_file(tmp_path / "model.safetensors").get)
    with fake_mode():
        decoder = TorchDecoder(decoder_config, weights, CUDA)
        decoder.allocate_cache(8)
        logits = decoder.forward(BATCH)
    assert (logits.device, logits.shape, logits.dtype) == (CUDA, (3, VOCAB), torch.float32)


def test_a_hooked_model_stays_on_the_device(tmp_path, monkeypatch):
    model = save_tiny(tmp_path, tiny_config("gemma3_text", head_dim=16))
    model.set_attn_implementation("mlserver_llm")
    with fake_mode(), IndexOnMeta():
        for module in model.modules():
            for group in (module._parameters, module._buffers):
                group.update({k: v.detach().to(CUDA) for k, v in group.items() if v is not None})
        # The check at load compares values, and these tensors have none.
        monkeypatch.setattr(HookedModel, "_install_and_check", lambda self: self.forward(BATCH[:1]))
        hooked = HookedModel(model)
        hooked.allocate_cache(8)
        logits = hooked.forward(BATCH)
    assert (logits.device, logits.shape, logits.dtype) == (CUDA, (3, VOCAB), torch.float32)


def test_attention_with_a_window_a_cap_and_sinks_stays_on_the_device():
    with fake_mode():
        q, k, sinks = (torch.ones(shape).to(CUDA) for shape in ((22, 4, 8), (22, 2, 8), 4))
        cache = reference.LayerCache.allocate(8, (2, 8), (2, 8), torch.float32, CUDA)
        out = reference.Step(BATCH, CUDA).attend(cache, q, k, k, 1.0, 5, 30.0, sinks)
    assert (out.device, out.shape) == (CUDA, q.shape)


def test_the_sampler_stays_on_the_device():
    everything = {
        "temperature": 0.7,
        "top_k": 5,
        "top_p": 0.9,
        "min_p": 0.1,
        "min_tokens": 9,
        "repetition_penalty": 1.1,
        "presence_penalty": 0.1,
        "frequency_penalty": 0.1,
        "logit_bias": [(3, 1.0), (4, 1.0)],
        "stop_token_ids": [2, 9],
    }
    sequences = [Sequence(job(0, [1, 2]))] + [
        Sequence(job(i, [1, 2], **everything)) for i in (1, 2)
    ]
    with fake_mode():
        tokens = sample(torch.ones(3, VOCAB).to(CUDA), sequences)
    assert (tokens.device, tokens.shape) == (CUDA, (3,))
