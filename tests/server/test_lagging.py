import json
import socket

import httpx

from tests.support.server import wait_until

CHOICES, TOKENS = 4, 200
BODY = {"model": "tiny", "max_tokens": TOKENS, "ignore_eos": True, "seed": 1}
MESSAGES = [{"role": "user", "content": "hi"}]


def chunks_of(response):
    lines = response.read().split(b"\n\n")
    assert lines[-2:] == [b"data: [DONE]", b""]
    return [json.loads(line.removeprefix(b"data: ")) for line in lines[:-2]]


def test_a_client_that_lags_gets_the_same_reply_in_fewer_chunks(server):
    def generated():
        return server.metrics("tiny")["generated_tokens_total"]

    path = "/v1/chat/completions"
    body = BODY | {"messages": MESSAGES, "n": CHOICES, "logprobs": True, "top_logprobs": 20}
    streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
    narrow = httpx.HTTPTransport(socket_options=[(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)])
    before = generated()
    with (
        httpx.Client(transport=narrow, timeout=180, trust_env=False) as client,
        client.stream("POST", server.url + path, json=streamed) as response,
    ):
        wait_until(lambda: generated() - before >= CHOICES * TOKENS)
        *chunks, last = chunks_of(response)
    assert len(chunks) < CHOICES * TOKENS / 3
    whole = server.http.post(path, json=body).json()
    assert last["usage"]["completion_tokens"] == whole["usage"]["completion_tokens"]
    for choice in whole["choices"]:
        own = [c for chunk in chunks for c in chunk["choices"] if c["index"] == choice["index"]]
        assert "".join(c["delta"]["content"] for c in own) == choice["message"]["content"]
        assert [e for c in own for e in c["logprobs"]["content"]] == choice["logprobs"]["content"]
