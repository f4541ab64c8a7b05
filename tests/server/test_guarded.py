"""A server with a key and no parallel workers: who gets in, what it tells, and how it stops."""

import gzip
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import httpx
import openai
import pytest
from mlserver.grpc import dataplane_pb2 as pb
from mlserver.grpc.dataplane_pb2_grpc import GRPCInferenceServiceStub

from tests.support.server import (
    chat,
    completion,
    has_ended,
    output,
    read_events,
    serving,
    tensor,
    wait_until,
    write_settings,
)
from tests.support.translator import translate
from tests.support.wired import POISON, save_wired

KEY, SECRET = "sesame-1234", "a private prompt"
BEARER = {"Authorization": f"Bearer {KEY}"}
MESSAGES = {"model": "m_2", "messages": [{"role": "user", "content": SECRET}]}
GUARDED = {
    "/v1/chat/completions": MESSAGES,
    "/v1/completions": {"prompt": SECRET},
    "/v1/models": None,
    "/v1/models/m_2": None,
    "/triton/v2/models/m_2/generate": {"text_input": SECRET, "max_tokens": 1},
    "/triton/v2/models/m_2/generate_stream": {"text_input": SECRET, "max_tokens": 1},
    "/invocations": {"inputs": SECRET},
    "/generate": {"prompt": SECRET, "max_tokens": 1},
    "/v2/models/m_2/infer": chat(SECRET),
    "/v2/models/m_2/generate": chat(SECRET),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    save_wired(root / "weights")
    write_settings(root / "m_2", {"model": str(root / "weights"), "max_num_seqs": 3})
    env = {"PARALLEL_WORKERS": "0", "LLM_API_KEY": f"{KEY}\n", "LLM_DRAIN_S": "8"}
    env = {f"MLSERVER_{name}": value for name, value in env.items()}
    with serving(root, tmp_path_factory.mktemp("work"), ["m_2"], **env) as running:
        running.http.headers.update(BEARER)
        yield running


@pytest.fixture
def stub(server):
    with grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield GRPCInferenceServiceStub(channel)


def grpc_request(name="prompt", **kwargs):
    request = pb.ModelInferRequest(model_name="m_2")
    request.parameters["kwargs"].string_param = json.dumps(kwargs)
    data = request.inputs.add(name=name, datatype="BYTES", shape=[1]).contents.bytes_contents
    data.append(SECRET.encode())
    return request


def call(server, path, body, authorization):
    headers = {"Authorization": authorization.encode()} if authorization else {}
    request = httpx.Request(
        "POST" if body else "GET", server.url + path, json=body, headers=headers
    )
    return server.http.send(request)


@pytest.mark.parametrize("path", GUARDED)
def test_a_route_needs_the_key(server, path):
    for wrong in (None, KEY, f"Basic {KEY}", "Bearer", f"Bearer {KEY}5", "Bearer sésame"):
        refusal = call(server, path, GUARDED[path], wrong)
        assert (refusal.status_code, "Bearer <key>" in refusal.text) == (401, True)
    assert call(server, path, GUARDED[path], f"bearer  {KEY}").status_code == 200


def test_every_route_of_ours_is_guarded_or_is_for_health(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    ours = {path.replace("{name}", "m_2") for path in paths if not path.startswith("/v2")}
    health = ours - GUARDED.keys()
    assert health == {"/health", "/ping", "/triton/v2/health/ready"}
    for path in (*health, "/v2/health/live", "/v2/health/ready", "/v2/models/m_2/ready"):
        assert call(server, path, None, None).status_code == 200


def test_streams_and_translated_calls_are_refused_in_band(server):
    forged = chat("a") | {"parameters": {"headers": {"authorization": f"Bearer {KEY}"}}}
    [chunk] = read_events(call(server, "/v2/models/m_2/infer_stream", forged, None))
    assert "API key" in chunk["parameters"]["error"]
    reply = call(server, "/v2/models/m_2/infer", translate(MESSAGES), None).json()
    assert json.loads(output(reply, "output_all")[0])["error"]["code"] == "invalid_api_key"


def test_the_sdk_and_grpc_know_the_refusal(server, stub):
    with pytest.raises(openai.AuthenticationError):
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="wrong").models.list()
    with pytest.raises(grpc.RpcError) as refusal:
        stub.ModelInfer(grpc_request(max_tokens=2))
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
    [chunk] = stub.ModelStreamInfer(iter([grpc_request(max_tokens=2)]))
    assert "API key" in chunk.parameters["error"].string_param
    reply = stub.ModelInfer(
        grpc_request(max_tokens=2), metadata=[("authorization", f"Bearer {KEY}")]
    )
    assert reply.parameters["completion_tokens"].int64_param == 2


def test_a_request_is_counted_and_logged(server):
    before = server.metrics("m_2")
    body = {"prompt": "x" * 40, "max_tokens": 5, "n": 2}
    replies = [server.http.post("/v1/completions", json=body).json() for _ in range(2)]
    server.post("m_2", chat("a", top_p=7) | {"id": 'a"\nb'})
    change = {name: value - before.get(name, 0) for name, value in server.metrics("m_2").items()}
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
    expected = {
        "prompt_tokens_total": 80,
        "generated_tokens_total": 20,
        "cached_tokens_total": sum(cached),
        "requests_total:length": 2,
        "requests_total:invalid": 1,
        "time_to_first_token_seconds_count": 2,
        "queue_time_seconds_count": 2,
        "request_duration_seconds_count": 2,
        "inter_token_latency_seconds_count": 16,
    }
    assert {name: change[name] for name in expected} == expected
    assert 'running{model="m",model_name="m_2"} 0' in server.http.get(server.metrics_url).text
    counts = "finish_reason=length prompt_tokens=40 cached_tokens=32 generated_tokens=10"
    times = r"queue_s=[\d.]+ first_token_s=[\d.]+ total_s=[\d.]+\n"
    assert re.search(f"request id={replies[1]['id']} model_name=m_2 {counts} {times}", server.log)
    assert "request id=a??b model_name=m_2 finish_reason=invalid" in server.log


def test_the_queue_shows_in_the_gauges_and_is_served_by_priority(server):
    def gauges():
        metrics = server.metrics("m_2")
        return metrics["requests_running"], metrics["requests_waiting"]

    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        held = [stack.enter_context(server.open_stream("m_2", completion("a"))) for _ in range(3)]
        wait_until(lambda: gauges() == (3, 0))
        for count, priority in enumerate([5, 5, 5, -5], 1):
            body = completion("a", max_tokens=1, priority=priority) | {"id": f"priority{priority}"}
            last = pool.submit(server.infer, "m_2", body)
            wait_until(lambda count=count: gauges() == (3, count))
        assert server.metrics("m_2")["kv_cache_usage_ratio"] > 0
        held[0].close()
        last.result()
    # The first turn may be the one that is kept for the oldest.
    assert "-5" in re.findall(r"id=priority(\S+)", server.log)[:2]
    wait_until(lambda: gauges() == (0, 0))


def test_what_is_too_large_is_refused_by_name(server):
    def refusal(path, **request):
        response = server.http.post(path, **request)
        assert response.status_code in (400, 422)
        return response.text

    zipped = {"headers": {"Content-Encoding": "gzip"}}
    assert "32 MiB" in refusal("/v1/completions", content=b" " * (33 << 20))
    assert "32 MiB" in refusal("/generate", content=gzip.compress(b" " * (33 << 20)), **zipped)
    assert "not gzip" in refusal("/generate", content=b"{}", **zipped)
    packed = gzip.compress(json.dumps(MESSAGES).encode())
    assert server.http.post("/v1/chat/completions", content=packed, **zipped).is_success
    many = MESSAGES | {"messages": MESSAGES["messages"] * 50_001}
    assert "50000" in refusal("/v1/chat/completions", json=many)
    columns = {"inputs": [tensor(name, ["user"] * 50_001) for name in ("role", "content")]}
    assert "50000" in refusal("/v2/models/m_2/infer", json=columns)


def test_the_log_has_no_prompt_key_or_traceback(server, stub):
    assert server.http.post("/v1/completions", json={"prompt": [POISON]}).status_code == 500
    metadata = [("authorization", f"Bearer {KEY}")]
    request = grpc_request("role")
    request.inputs.append(grpc_request("content").inputs[0])
    with pytest.raises(grpc.RpcError, match=SECRET):
        stub.ModelInfer(request, metadata=metadata)
    assert [word for word in (SECRET, KEY, "Traceback") if word in server.log] == []


def test_sigterm_lets_requests_finish_but_waits_for_nobody_for_ever(server, stub):
    """The last, since it stops the server."""
    [worker] = server.workers()
    metadata = [("authorization", f"Bearer {KEY}")]
    endless = stub.ModelStreamInfer(iter([grpc_request()]), metadata=metadata)
    next(endless)
    stuck = socket.create_connection(("127.0.0.1", server.http.base_url.port))
    headers = f"Host: a\r\nAuthorization: Bearer {KEY}\r\nContent-Length: 9"
    stuck.sendall(f"POST /generate HTTP/1.1\r\n{headers}\r\n\r\n".encode())
    with stuck, server.open_stream("m_2", completion("a", max_tokens=100)) as response:
        first = next(chunks := read_events(response))
        server.process.terminate()
        assert len("".join(output(chunk, "text")[0] for chunk in (first, *chunks))) == 100
        with pytest.raises(grpc.RpcError, match="stopping"):
            stub.RepositoryModelLoad(pb.RepositoryModelLoadRequest(model_name="m_2"))
        assert list(endless)[-1].parameters["error"].string_param == "The model was unloaded."
        assert server.process.wait(60) == 0
    assert has_ended(worker)
    assert "Traceback" not in server.log
