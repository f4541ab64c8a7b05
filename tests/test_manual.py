"""The README's commands, those of the pages that have no test of their own, and every link."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from benchmarks.servers import free_ports
from tests.support.server import chat, output, serving, wait_until

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])


def commands(page, start):
    blocks = re.findall("```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return [block for block in blocks if block.startswith(start)]


def run(command, folder=ROOT):
    env = os.environ | {"PATH": PATH, "no_proxy": "127.0.0.1"}
    done = subprocess.run(command, shell=True, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_make_targets_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in titles
            ]
    targets = re.findall(r"^([a-z0-9-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:`|^)make ([a-z0-9-]+)", text, re.MULTILINE)) <= set(targets)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("curl"), reason="there is no curl")
def test_the_quickstart_and_a_benchmark_of_it():
    [serve], [ask] = commands("README.md", "make serve"), commands("README.md", "curl")
    [bench] = commands("docs/performance.md", "mlserver-llm bench")
    [shown] = re.findall("```json\n(.*?)\n```", (ROOT / "README.md").read_text(), re.DOTALL)
    names = (f"MLSERVER_{name}_PORT" for name in ("HTTP", "GRPC", "METRICS"))
    ports = dict(zip(names, map(str, free_ports(3)), strict=True))
    url = f"http://127.0.0.1:{ports['MLSERVER_HTTP_PORT']}"

    def is_ready():
        assert process.poll() is None
        try:
            return httpx.get(f"{url}/v2/models/chat/ready", trust_env=False).is_success
        except httpx.TransportError:
            return False

    options = {"shell": True, "cwd": ROOT, "env": os.environ | ports, "start_new_session": True}
    with subprocess.Popen(serve, **options) as process:
        try:
            wait_until(is_ready, 900)
            reply = run(ask.replace("http://127.0.0.1:8080", url))
            for part in "".join(map(str.strip, shown.splitlines())).split("..."):
                assert part in reply
            assert "crowd" in run(bench.replace("http://127.0.0.1:8080", url))
        finally:
            os.killpg(process.pid, signal.SIGTERM)


@pytest.mark.slow
def test_converting(tmp_path):
    folder = Path("settings_examples/converted")
    shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("weights"))
    [convert] = commands("docs/quantization.md", "mlserver-llm convert")
    run(convert, tmp_path)
    with serving(tmp_path / folder, tmp_path, ["converted"]) as server:
        question = chat("What is the capital of France?", max_tokens=12)
        assert "Paris" in output(server.infer("converted", question))[0]
