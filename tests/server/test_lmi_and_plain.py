import json

import pytest
import transformers

from tests.support.models import GPT2

PROMPT, REPLY = "One, two, three,", " four, five"


@pytest.fixture
def invoke(server):
    def invoke(inputs=PROMPT, stream=False, model="gpt2", **parameters):
        parameters = {"max_new_tokens": 3, **parameters}
        body = {"model": model, "inputs": inputs, "parameters": parameters, "stream": stream}
        return server.http.post("/invocations", json=body)

    return invoke


def test_invocations(server, invoke):
    assert server.http.get("/ping").status_code == 200
    assert invoke().json() == {"generated_text": REPLY}
    assert invoke([PROMPT], return_full_text=True).json() == [{"generated_text": PROMPT + REPLY}]
    details = invoke(details=True, max_new_tokens=None, ignore_eos_token=True).json()["details"]
    assert (details["finish_reason"], details["generated_tokens"]) == ("length", 30)
    assert len(details["tokens"]) == 30
    stopped = invoke(details=True, stop_sequences=[" five"]).json()
    assert stopped["details"]["finish_reason"] == "stop_sequence"


def test_invocations_streams_a_line_for_each_token(invoke):
    lines = list(map(json.loads, invoke(stream=True).text.splitlines()))
    tokens = [line["token"] for line in lines]
    assert [t["id"] for t in tokens] == transformers.AutoTokenizer.from_pretrained(GPT2).encode(
        REPLY
    )
    assert "".join(token["text"] for token in tokens) == REPLY
    assert all(-5 < token["log_prob"] < 0 for token in tokens)
    assert [line.get("generated_text") for line in lines] == [None, None, REPLY]


def test_generate_streams_unless_told_not_to(server):
    body = {"model": "gpt2", "prompt": PROMPT, "max_tokens": 3}
    assert server.http.post("/generate", json=body | {"stream": False}).json() == {"text": REPLY}
    *chunks, rest = server.http.post("/generate", json=body).content.split(b"\0")
    assert ("".join(json.loads(chunk)["text"][0] for chunk in chunks), rest) == (REPLY, b"")


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        ("/invocations", {"inputs": "a", "model": None}, 400, "`model` must name one"),
        ("/invocations", {"inputs": "a", "model": "absent"}, 404, "'absent'"),
        ("/invocations", {}, 400, "`inputs`"),
        ("/invocations", {"inputs": ["a", "b"], "stream": True}, 400, "`inputs`"),
        ("/invocations", {"inputs": "a", "parameters": {"watermark": True}}, 400, "`watermark`"),
        ("/generate", {"prompt": "a", "n": 2}, 400, "`n`"),
        ("/generate", {"prompt": ""}, 400, "`prompt`"),
    ],
)
def test_a_refusal_names_its_cause(server, path, body, status, named):
    response = server.http.post(path, json={"model": "gpt2", **body})
    assert (response.status_code, named in response.json()["error"]) == (status, True)
