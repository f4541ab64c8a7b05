import hashlib
import json
import socket
from http.server import BaseHTTPRequestHandler

import pytest
from huggingface_hub import hf_hub_download

from mlserver_llm.checkpoint import Checkpoint
from mlserver_llm.errors import LoadError
from tests.support.loopback import listening
from tests.support.models import SMOL


class RefusingHub(BaseHTTPRequestHandler):
    """Answers with the error code that the model's name spells."""

    def do_GET(self):
        code = self.path.partition("org/")[2].split("/")[0]
        self.send_response({"GatedRepo": 401, "Forbidden": 403}.get(code, 404))
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()


class BranchOnlyMirror(BaseHTTPRequestHandler):
    """Serves its files, and lists them for `main` but not for its commit."""

    COMMIT = "c" * 40
    FILES = ("config.json", "generation_config.json", "pytorch_model.bin", "onnx/config.json")

    def do_GET(self):
        route = self.path.partition("?")[0]
        name = route.partition("/resolve/")[2].partition("/")[2]
        if route.endswith("/tree/main"):
            body = [{"type": "file", "path": path, "size": 1, "oid": path} for path in self.FILES]
        elif route.endswith(("/api/models/org/model", "/revision/main")):
            siblings = [{"rfilename": path} for path in self.FILES]
            body = {"id": "org/model", "sha": self.COMMIT, "siblings": siblings}
        elif name in self.FILES:
            body = {"file": name}
        else:
            self.send_error(404)
            return
        content = json.dumps(body).encode()
        self.send_response(200)
        self.send_header("X-Repo-Commit", self.COMMIT)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def do_HEAD(self):
        self.do_GET()


@pytest.fixture
def hub():
    with listening(RefusingHub) as server:
        yield server.url


@pytest.fixture
def mirror():
    with listening(BranchOnlyMirror) as server:
        yield server.url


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


@pytest.mark.parametrize("partly_cached", [False, True])
def test_a_mirror_that_cannot_list_a_commit_gives_the_whole_model(mirror, tmp_path, partly_cached):
    options = {"endpoint": mirror, "cache_dir": tmp_path}
    if partly_cached:
        hf_hub_download("org/model", "config.json", **options)
    checkpoint = Checkpoint("org/model", **options)
    small = {"config.json", "generation_config.json"}
    assert {path.name for path in checkpoint.folder.iterdir()} == small
    assert checkpoint.read_json("generation_config.json") == {"file": "generation_config.json"}
    assert checkpoint.fetch_weights() == []
    assert {path.name for path in checkpoint.folder.iterdir()} == {*small, "pytorch_model.bin"}


def test_a_missing_shard_is_named(tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"w": "b.safetensors"}}')
    with pytest.raises(LoadError, match=r"lacks its shard b\.safetensors"):
        Checkpoint(str(tmp_path)).fetch_weights()
