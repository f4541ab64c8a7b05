import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from mlserver_llm.checkpoint import Checkpoint
from mlserver_llm.errors import LoadError
from tests.support.models import SMOL


class RefusingHub(BaseHTTPRequestHandler):
    """Answers with the error code that the model's name spells."""

    def do_GET(self):
        code = self.path.partition("org/")[2].split("/")[0]
        self.send_response({"GatedRepo": 401, "Forbidden": 403}.get(code, 404))
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()


@pytest.fixture
def hub():
    with HTTPServer(("127.0.0.1", 0), RefusingHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def dead_hub():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("org/GatedRepo", "is gated: accept its terms"),
        ("org/RepoNotFound", "check `model` for a typo"),
        ("org/Forbidden", "check `model` for a typo"),
        ("org/RevisionNotFound", "correct `revision`"),
        ("not/a/hub/id", "neither a folder nor a model"),
    ],
)
def test_a_refusal_by_the_hub_becomes_one_line_of_advice(hub, tmp_path, name, advice):
    with pytest.raises(LoadError, match=advice) as caught:
        Checkpoint(name, "v1", endpoint=hub, cache_dir=tmp_path)
    assert "\n" not in str(caught.value)


def test_without_the_hub_a_downloaded_model_loads_and_another_says_why_not(dead_hub, tmp_path):
    files = Checkpoint(SMOL).fetch_weights()
    assert Checkpoint(SMOL, endpoint=dead_hub).fetch_weights() == files
    with pytest.raises(LoadError, match="the hub can't be reached"):
        Checkpoint(SMOL, endpoint=dead_hub, cache_dir=tmp_path)


def test_a_missing_shard_is_named(tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"w": "b.safetensors"}}')
    with pytest.raises(LoadError, match=r"lacks its shard b\.safetensors"):
        Checkpoint(str(tmp_path)).fetch_weights()
