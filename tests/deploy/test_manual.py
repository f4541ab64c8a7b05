"""Runs what docs/deployment.md and docs/migrating.md show, as far as it needs no cluster.

A comment after a command is text that it must print.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.container import CHECKOUT, WARM_CACHE, running
from tests.deploy.manifests import FOLDERS, of_kind
from tests.support import translator
from tests.support.server import serving, wait_until

DEPLOYMENT = (CHECKOUT / "docs/deployment.md").read_text()
# The part on vLLM names a model that is too large to run here. tests/cli checks its flags.
MIGRATING, _ = (CHECKOUT / "docs/migrating.md").read_text().split("\n## Moving from vLLM")
needs_curl = pytest.mark.skipif(not shutil.which("curl"), reason="there is no curl")


def examples(page, program):
    found = re.findall(f"^({program} .*?)  # (.*?)$", page, re.DOTALL | re.MULTILINE)
    assert len(found) == page.count(f"\n{program} ")
    return found


def run(example, folder=CHECKOUT, url=""):
    command, expected = example
    env = os.environ | {"no_proxy": "127.0.0.1"}
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])
    command = command.replace("http://127.0.0.1:8080", url)
    done = subprocess.run(command, shell=True, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert expected in done.stdout


def test_the_folders_files_and_labels_that_it_names_exist():
    applied = set(re.findall(r"apply -k seldon/(\S+)", DEPLOYMENT))
    assert applied - set(FOLDERS) == {"server-config"}
    assert all(folder in applied or f"`{folder}`" in DEPLOYMENT for folder in FOLDERS)
    for path in re.findall(r"(?:-f |\]\(\.\./)([\w./-]+)", DEPLOYMENT):
        assert (CHECKOUT / path).exists()
    labels = {model["metadata"]["labels"]["example"] for model in of_kind("Model", "models")}
    assert set(re.findall(r"-l example=(\S+)", DEPLOYMENT)) <= labels


@pytest.mark.slow
def test_checking_sizes():
    [example] = examples(DEPLOYMENT, "mlserver-llm")
    run(example)


@pytest.mark.slow
@needs_curl
def test_asking_the_container_as_compose_runs_it(tmp_path):
    shutil.copytree(CHECKOUT / "settings_examples/quickstart", tmp_path / "models/mounted")
    own = {"MLSERVER_PARALLEL_WORKERS": "0", "MLSERVER_LOAD_MODELS_AT_STARTUP": "true"}
    with running(tmp_path, **own, **WARM_CACHE) as server:
        wait_until(lambda: server.is_ready("chat"), 600)
        assert server.http.get("/health").status_code == 200
        run(examples(DEPLOYMENT, "curl")[0], url=server.url)


@pytest.mark.slow
@needs_curl
def test_asking_through_the_mesh(agent):
    agent.load("chat_1", CHECKOUT / "settings_examples/quickstart")
    with translator.running(agent.server, "_1") as mesh:
        run(examples(DEPLOYMENT, "curl")[1], url=mesh)


@pytest.mark.slow
@needs_curl
def test_migrating(tmp_path):
    [settings] = re.findall("```json\n(.*?)```", MIGRATING, re.DOTALL)
    (tmp_path / "models/chat").mkdir(parents=True)
    (tmp_path / "models/chat/model-settings.json").write_text(settings)
    [check], [ask] = examples(MIGRATING, "mlserver-llm"), examples(MIGRATING, "curl")
    run(check, tmp_path)
    with serving(tmp_path / "models", tmp_path, ["chat"]) as server:
        run(ask, url=server.url)
