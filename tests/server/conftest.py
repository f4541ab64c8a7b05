import pytest

from tests.support.models import FLAN, GPT2, SMOL
from tests.support.server import serving, write_settings


@pytest.fixture(scope="session")
def server(tmp_path_factory, tiny_llama):
    """Several models on MLServer's defaults, parallel workers and gzip included."""
    root = tmp_path_factory.mktemp("models")
    seldon_style = {"model": SMOL, "device": "cpu", "max_tokens": -1, "their_own_key": 1}
    write_settings(root / "chat", seldon_style, "mlserver_llm_local.runtime.Local")
    write_settings(root / "gpt2", {"model": GPT2}, model_type="completions")
    write_settings(root / "tiny", {"model": str(tiny_llama)})
    template = {"prompt_options": {"uri": "prompt.jinja", "tokens": {"task": "Translate to"}}}
    write_settings(root / "t5", {"model": FLAN}, prompt_utils=template)
    (root / "t5/prompt.jinja").write_text(
        "{{ task }} {{ language[0] }}: {{ messages[-1].content }}"
    )
    with serving(root, tmp_path_factory.mktemp("work"), ["chat", "gpt2", "tiny", "t5"]) as running:
        yield running
