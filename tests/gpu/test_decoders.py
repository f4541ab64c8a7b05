"""Whole models on the Triton kernels, against transformers."""

import pytest
import torch
import transformers

from mlserver_llm.models.hf.hooked import HookedModel
from mlserver_llm.ops.batch import Chunk
from tests.models.test_runner_choice import HOOKED
from tests.models.test_tuned import FAMILIES
from tests.support import families
from tests.support.decoders import load, pack
from tests.support.gpu import DEVICE, needs_kernels
from tests.support.logits import paged_and_plain_logits, relative_error
from tests.support.models import random_ids, save_tiny, tiny_config
from tests.support.stored_formats import write_stored

pytestmark = needs_kernels


@pytest.mark.parametrize("name", families.TUNED)
def test_a_familys_logits_match_transformers(tmp_path, name):
    (plain := families.make(name)).save_pretrained(tmp_path)
    got, expected = paged_and_plain_logits(load(tmp_path, "triton"), plain)
    # One of its rows magnifies rounding: any two of our kernels and transformers differ by 4e-4.
    atol = 2e-3 if name == "qwen3-next" else 3e-4
    torch.testing.assert_close(got, expected, atol=atol, rtol=1e-4)


@pytest.mark.parametrize("name", ["gpt-oss-mxfp4", "kimi-ct-int4", "mistral-small4-fp8"])
def test_packed_experts_answer_as_the_floats_that_they_stand_for(tmp_path, caplog, name):
    folder, floats = write_stored(name, tmp_path)
    model, ids = load(folder, "triton"), random_ids(5)
    model.allocate_cache(1, 1)
    tables = [[group] for group in range(len(model.cache_groups.groups))]
    got = model.forward(pack([Chunk(ids, 0, tables, len(ids))], DEVICE)).cpu()
    with torch.no_grad():
        torch.testing.assert_close(got, floats(torch.tensor([ids])).logits[0], atol=3e-4, rtol=1e-4)
    assert "are not used" not in caplog.text


@pytest.mark.parametrize("name", FAMILIES)
def test_the_decoders_logits_match_transformers(tmp_path, name):
    family, changes = FAMILIES[name]
    plain = save_tiny(tmp_path, tiny_config(family, **changes))
    got, expected = paged_and_plain_logits(load(tmp_path, "triton"), plain)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kv", ["int8", "int4"])
def test_the_decoder_quantizes_its_cache_as_the_reference_does(tmp_path, kv):
    plain = save_tiny(tmp_path, tiny_config("qwen3", head_dim=32))
    models = (load(tmp_path, isa, kv=kv) for isa in ("triton", "none"))
    (got, exact), (expected, _) = (paged_and_plain_logits(one, plain) for one in models)
    assert relative_error(got, expected) < relative_error(expected, exact) / 4


@pytest.mark.parametrize("name", ["gemma2-gelu", "gpt-oss-partial-rope", "gpt2"])
def test_a_hooked_models_logits_match_transformers(tmp_path, name):
    plain = save_tiny(tmp_path, HOOKED[name]())
    hooked = HookedModel(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE))
    hooked._attention = hooked._triton_attention()  # on a CPU it would not try
    assert hooked.kernels == "triton"
    got, expected = paged_and_plain_logits(hooked, plain)
    torch.testing.assert_close(got, expected, atol=2e-4, rtol=2e-4)
