"""A real `mlserver start` on a GPU."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.gpu import needs_gpu
from tests.support.server import serving, write_settings

pytestmark = needs_gpu


@pytest.fixture(scope="module")
def server(tiny_llama, tmp_path_factory):
    pytest.importorskip("mlserver")
    folder = tmp_path_factory.mktemp("models")
    write_settings(folder / "gpu", {"model": str(tiny_llama), "max_tokens": 4096})
    write_settings(folder / "cpu", {"model": str(tiny_llama), "device": "cpu", "threads": 1})
    program = shutil.which("mlserver")
    work = tmp_path_factory.mktemp("work")
    with serving(folder, work, ["gpu", "cpu"], program and Path(program).parent) as server:
        yield server


def complete(server, model="gpu", **options):
    body = {"model": model, "prompt": "Once upon a time", "max_tokens": 24} | options
    response = server.http.post("/v1/completions", json=body)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["text"]


def test_a_crowd_gets_what_the_cpu_gives(server):
    assert re.search("runner=tuned .*device=cuda:0 .*kernels=triton", server.log)
    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(lambda seed: complete(server, seed=seed), range(8)))
    assert texts == [complete(server, "cpu", seed=seed) for seed in range(8)]
    assert len(set(texts)) == 8


def test_a_reply_keeps_to_its_schema(server):
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}, "size": {"enum": ["S", "M"]}},
        "required": ["ok", "size"],
        "additionalProperties": False,
    }
    body = {
        "model": "gpu",
        "messages": [{"role": "user", "content": "Hello"}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
    }
    response = server.http.post("/v1/chat/completions", json=body)
    reply = json.loads(response.json()["choices"][0]["message"]["content"])
    assert isinstance(reply["ok"], bool) and reply["size"] in ("S", "M")
