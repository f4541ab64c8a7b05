"""SmolLM2-135M-Instruct, as gptqmodel itself quantized it. `make test-quantized` makes them."""

import os
from pathlib import Path

import pytest

from tests.support.quantized import dequantized_layers
from tests.support.server import chat, output, serving, write_settings

pytestmark = pytest.mark.quantized


@pytest.mark.parametrize("name", ["gptq", "gptq-desc-act", "awq"])
def test_weights_equal_gptqmodels_and_the_model_answers(name, tmp_path):
    folder = Path(os.environ["QUANTIZED_CHECKPOINTS"], name).resolve()
    assert len(dequantized_layers(folder)) == 30 * 7
    write_settings(tmp_path / "m", {"model": str(folder)})
    with serving(tmp_path / "m", tmp_path, ["m"]) as server:
        # gptqmodel writes `do_sample` into the checkpoint, so the default reply is a random one.
        question = chat("What is the capital of France?", max_tokens=30, temperature=0)
        reply = server.infer("m", question)
        assert "Paris" in output(reply)[0]
        assert "runner=tuned" in server.log and "isa=none" not in server.log
