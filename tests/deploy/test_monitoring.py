"""The dashboard's queries and the autoscaler's, in a real Prometheus that scrapes a real server."""

import json
import math
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPConnection

import httpx
import psutil
import pytest
import yaml

from tests.deploy.agent import pod
from tests.deploy.container import CHECKOUT, WARM_CACHE
from tests.deploy.manifests import of_kind
from tests.support.models import SMOL
from tests.support.server import chat, wait_until, write_settings

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("prometheus"), reason="there is no prometheus"),
]
MONITORING = CHECKOUT / "docker/monitoring"


@contextmanager
def prometheus(folder, metrics_port):
    config = yaml.safe_load((MONITORING / "prometheus.yaml").read_text())
    config["global"]["scrape_interval"] = "500ms"
    [job] = config["scrape_configs"]
    labels = {"namespace": "seldon-mesh", "pod": "llm-scaled-0"}
    job["static_configs"] = [{"targets": [f"127.0.0.1:{metrics_port}"], "labels": labels}]
    # Core 2's own PodMonitor scrapes the same port.
    config["scrape_configs"].append(job | {"job_name": "core-2"})
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def values(query):
        with suppress(httpx.TransportError):
            reply = httpx.get(
                f"http://{address}/api/v1/query", params={"query": query}, trust_env=False
            )
            if reply.status_code != 503:
                assert reply.is_success, reply.text
                return [float(row["value"][1]) for row in reply.json()["data"]["result"]]
        return []

    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=folder) as process:
        try:
            yield values
        finally:
            process.terminate()


@pytest.fixture(scope="module", params=["0", "1"], ids="{} parallel workers".format)
def watched(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    settings = {"model": SMOL, "max_num_seqs": 2, "speculative": {"method": "ngram"}}
    write_settings(folder / "artifact", settings)
    with pod(folder, MLSERVER_PARALLEL_WORKERS=request.param, **WARM_CACHE) as agent:
        agent.load("scaled_1", folder / "artifact")
        port = psutil.Process(agent.server.process.pid).environ()["MLSERVER_METRICS_PORT"]
        with prometheus(folder, port) as values:
            wait_until(lambda: len(values("mlserver_llm_requests_running")) == 2)
            yield agent.server, values


def test_every_panel_has_numbers(watched):
    server, values = watched
    for _ in range(2):
        server.infer("scaled_1", chat("Tell me about rivers. " * 10, max_tokens=8, ignore_eos=True))
    wait_until(lambda: values('mlserver_llm_requests_total{finish_reason="length"}') == [2, 2])

    variables = {"$job": "mlserver-llm", "$model": "scaled", "$__rate_interval": "1m"}
    for panel in json.loads((MONITORING / "dashboard.json").read_text())["panels"]:
        for target in panel["targets"]:
            query = target["expr"]
            for name, value in variables.items():
                query = query.replace(name, value)
            found = values(query)
            assert found and all(map(math.isfinite, found)), query


def test_the_autoscaler_counts_running_and_waiting_requests_once(watched):
    server, values = watched
    [scaler] = of_kind("ScaledObject", "autoscaling")
    query = scaler["spec"]["triggers"][0]["metadata"]["query"].replace("[1m]", "[2s]")
    body = json.dumps(chat("Go on.", max_tokens=8000, ignore_eos=True))
    with ExitStack() as streams:
        for _ in range(5):
            # httpx would wait for the headers, which come only with the first token.
            connection = HTTPConnection(server.url.removeprefix("http://"))
            streams.callback(connection.close)
            headers = {"Content-Type": "application/json"}
            connection.request("POST", "/v2/models/scaled_1/infer_stream", body, headers)
        wait_until(lambda: values(query) == [5], 60)
        assert values("mlserver_llm_requests_waiting") == [3, 3]
    wait_until(lambda: values(query) == [0], 60)
