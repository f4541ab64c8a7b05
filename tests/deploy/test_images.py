"""The parts of the images that need neither Docker nor an install."""

import json
import os
import re
import subprocess
import sys

import pytest
import yaml

from mlserver_llm.backends.catalog import installed_interpreter
from tests.deploy.container import CHECKOUT, environment, last_stage

DOCKER = CHECKOUT / "docker"


def run(*command, **env):
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | env)


@pytest.mark.parametrize("image", ["cpu", "cuda", "vendor"])
def test_each_image_meets_core_2s_contract(image):
    stage, env = last_stage(image), environment(image)
    assert stage["USER"] == "1000:1000"
    assert json.loads(stage["ENTRYPOINT"])[-1] == "/opt/mlserver/bin/entrypoint"
    assert stage["CMD"] == "[]"
    assert environment("cpu").items() - env.items() <= {("PATH", "/opt/mlserver/bin:$PATH")}
    for name, value in env.items():
        if re.search("HOME|CACHE|EXTENSIONS|WORKSPACE", name):
            assert value.startswith("/cache")


def test_the_entry_point_runs_a_given_command_instead():
    assert run(DOCKER / "entrypoint.sh", "echo", "two  words").stdout == "two  words\n"


def test_the_entry_point_warns_of_a_cache_that_it_cannot_write_and_goes_on(tmp_path):
    (tmp_path / "entrypoint").symlink_to(DOCKER / "entrypoint.sh")
    (tmp_path / "mlserver").write_text('#!/bin/sh\ntest -w . && echo "$1" "$2"\n')
    (tmp_path / "mlserver").chmod(0o755)
    home = str(tmp_path / "absent")
    done = run(tmp_path / "entrypoint", HOME=home, MLSERVER_MODELS_DIR="/my models")
    assert done.stdout == "start /my models\n"
    assert f"can't write to {home}" in done.stderr


def test_a_vendors_interpreter_is_found_and_gets_its_search_path_back(tmp_path, monkeypatch):
    assert installed_interpreter("neuron") is None
    monkeypatch.setenv("MLSERVER_LLM_ENGINES_DIR", str(tmp_path))
    (sdk := tmp_path / "the sdk").mkdir()
    (sdk / "transformers.py").write_text("origin = 'vendor'")
    link = DOCKER / "link-engine.sh", tmp_path, "neuron", sys.executable
    assert run(*link, PYTHONPATH=str(sdk)).returncode == 0

    code = "import transformers; print(transformers.origin)"
    assert run(installed_interpreter("neuron"), "-c", code, PYTHONPATH="").stdout == "vendor\n"
    assert installed_interpreter("transformers") is None


def test_linking_an_absent_interpreter_fails_the_build(tmp_path):
    done = run(DOCKER / "link-engine.sh", tmp_path, "neuron", "python-absent")
    assert done.returncode == 1
    assert "no program python-absent" in done.stderr


def test_compose_mounts_files_that_exist_and_publishes_only_on_loopback():
    for service in yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"].values():
        assert all(port.startswith("127.0.0.1:") for port in service["ports"])
        sources = re.findall(r"(\.\.?/[^:}]+)", " ".join(service["volumes"]))
        assert sources
        assert all((DOCKER / source).exists() for source in sources)
