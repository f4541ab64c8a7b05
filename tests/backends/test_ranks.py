"""Tensor parallelism's processes, for real, on the CPU."""

import sys

import pytest
import torch

from mlserver_llm.backends.transformers import placement
from mlserver_llm.contract import EngineConfig
from mlserver_llm.errors import LoadError
from tests.support.models import tiny_config
from tests.support.server import (
    completion,
    has_ended,
    output,
    read_events,
    serving,
    wait_until,
    workers_under,
    write_settings,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="ranks need Linux")


@pytest.mark.slow
def test_ranks_listen_on_loopback_and_one_that_dies_restarts_them_all(server, root, wired):
    write_settings(root / "split", {"model": str(wired), "tensor_parallel_size": 2})
    server.load("split").raise_for_status()
    [worker] = server.workers()
    [rank] = workers_under(worker)
    bound = {c.laddr.ip for one in (worker, rank) for c in one.net_connections()}
    assert bound
    assert bound <= {"127.0.0.1", "::1"}
    with server.open_stream("split", completion("a", max_tokens=200)) as response:
        first = next(chunks := read_events(response))
        rank.kill()
        assert len("".join(output(chunk, "text")[0] for chunk in (first, *chunks))) == 200
    assert has_ended(worker)
    assert server.metrics("split")["engine_restarts_total"] == 1
    server.unload("split")


def test_no_rank_outlives_a_killed_server(wired, tmp_path):
    write_settings(tmp_path / "m", {"model": str(wired), "tensor_parallel_size": 2})
    with serving(tmp_path / "m", tmp_path, MLSERVER_PARALLEL_WORKERS="0", wait_for=None) as server:
        wait_until(lambda: any(workers_under(worker) for worker in server.workers()))
        [worker] = server.workers()
        [rank] = workers_under(worker)
        rank.suspend()  # so that it can't go by itself
        server.process.kill()
        wait_until(lambda: has_ended(worker) and has_ended(rank), 30)


@pytest.mark.parametrize(
    ("family", "size", "quantization", "why"),
    [
        ("llama", 3, None, "2 key-value heads"),
        ("bloom", 2, None, "no plan"),
        ("llama", 2, "int8", "int8"),
    ],
)
def test_a_model_that_cannot_be_split_says_why(family, size, quantization, why):
    config = EngineConfig("m", tensor_parallel_size=size)
    with pytest.raises(LoadError, match=f"`tensor_parallel_size`.*{why}"):
        placement.check_split(config, tiny_config(family), torch.device("cpu"), quantization)
