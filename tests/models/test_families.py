"""Today's families: `check`, then the load, then the answers."""

import json
import re
from pathlib import Path

import pytest
import torch

from mlserver_llm.models import families
from tests.cli import commands
from tests.support.engines import build, job, run
from tests.support.families import FAMILIES, TUNED, make, save
from tests.support.logits import logit_error
from tests.support.models import random_ids

PROMPTS = [random_ids(150), random_ids(7, seed=1)]
SETTINGS = {"dtype": "float32", "threads": 1}
MANUAL = Path(__file__).parents[2] / "docs" / "families.md"
DOCUMENTED = {
    kind: runner
    for kinds, runner in re.findall(r"^\|[^|]+\| (`.+`) \| `(\w+)` \|", MANUAL.read_text(), re.M)
    for kind in re.findall(r"`(\w+)`", kinds)
}


def check(folder):
    settings = commands.document(model=str(folder), device="cpu", **SETTINGS)
    settings["parameters"]["extra"]["config"]["model_type"] = "completions"
    (path := folder / "model-settings.json").write_text(json.dumps(settings))
    return commands.run("check", path)


def checked_and_loaded(folder):
    said = check(folder)
    assert said.exit_code == 0, said.output
    engine, line = build(folder, kv_tokens=1024, **SETTINGS)
    assert re.search(r"runner  (\w+)", said.output)[1] == re.match(r"runner=(\w+)", line)[1]
    return engine, line


@torch.no_grad()
def logprobs_by_transformers(model, prompt, reply):
    logits = model(input_ids=torch.tensor([prompt + reply[:-1]]), use_cache=False).logits
    return logits[0, len(prompt) - 1 :].log_softmax(1)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_gives_transformers_tokens_in_a_batch(tmp_path, name):
    engine, line = checked_and_loaded(save(model := make(name), tmp_path))
    assert line.startswith("runner=tuned") == (name in TUNED)
    assert line.startswith(f"runner={DOCUMENTED[model.config.model_type]} ")
    replies = run(engine, [job(i, prompt, 32) for i, prompt in enumerate(PROMPTS)])
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        assert reply == logprobs_by_transformers(model, prompt, reply).argmax(1).tolist()


def test_the_manual_lists_every_family_that_is_tuned_or_tested():
    tuned = {kind for kind, runner in DOCUMENTED.items() if runner == "tuned"}
    assert tuned == {*families.FAMILIES, *families.WRAPPERS}
    assert DOCUMENTED.keys() - tuned == {FAMILIES[name][0] for name in FAMILIES.keys() - TUNED}


@pytest.mark.slow
@pytest.mark.parametrize("isa", ["", "none"])
@pytest.mark.parametrize("name", TUNED)
def test_a_tuned_family_stays_near_its_floats_when_rounded(tmp_path, monkeypatch, name, isa):
    """Random weights magnify rounding. A cache or a weight that is misread is off by about 1."""
    monkeypatch.setenv("MLSERVER_LLM_ISA", isa)
    save(model := make(name), tmp_path)
    # These magnify it far more than the others, on the hooked runner too.
    bound = {"gemma4-moe": 0.65, "gemma4-12b": 0.35}.get(name, 0.25)
    for config in ({"quantization": "int8", "dtype": "bfloat16"}, {"kv_cache_dtype": "int8"}):
        error, _ = logit_error(tmp_path, model, runner="tuned", kv_tokens=256, **config)
        assert 0 < error < bound, config
