"""`chat`, against a scripted server. test_serve.py has it talk to a real one."""

import contextlib
import json
import signal
import socket
import threading
from http.server import BaseHTTPRequestHandler

import pytest

from tests.cli.commands import Terminal, run
from tests.support.loopback import listening

STOP = {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}
WAIT = "until the client leaves"


def says(text, field="content"):
    return {"choices": [{"index": 0, "delta": {field: text}}]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.begin(self.server.status)
        self.wfile.write(json.dumps({"data": [{"id": n} for n in self.server.names]}).encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.heard.append(body | {"path": self.path, "key": self.headers["Authorization"]})
        reply = self.server.replies.pop(0) if self.server.replies else [says("Yes."), STOP]
        if isinstance(reply, dict):
            self.begin(400)
            self.wfile.write(json.dumps(reply).encode())
            return
        self.begin(200)
        for chunk in reply:
            if chunk == WAIT:
                self.rfile.read()
                self.server.left.set()
            else:
                self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

    def begin(self, status):
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def peer():
    with listening(Handler) as peer:
        peer.names, peer.status, peer.replies, peer.heard = ["only"], 200, [], []
        peer.left = threading.Event()
        yield peer


def contents(peer):
    return [[message["content"] for message in body["messages"]] for body in peer.heard]


def test_a_conversation_is_remembered_until_it_is_cleared(peer):
    typed = '\ufeffOne\r\n\n"""Two\n\n  lines"""\n/clear\n/usr is what?\n/exit\nUnsent\n'
    flags = "--system Brief --max-tokens 9 --temperature 0".split()  # noqa: SIM905
    result = run("chat", peer.url, *flags, input=typed, env={"MLSERVER_LLM_API_KEY": "key\n"})
    assert (result.exit_code, result.output) == (0, "Yes.\n" * 3)
    assert contents(peer) == [
        ["Brief", "One"],
        ["Brief", "One", "Yes.", "Two\n\n  lines"],
        ["Brief", "/usr is what?"],
    ]
    sent = {key: peer.heard[0][key] for key in ("model", "max_tokens", "temperature", "key")}
    assert sent == {"model": "only", "max_tokens": 9, "temperature": 0, "key": "Bearer key"}


def test_a_reply_stays_text_and_reasoning_stays_apart(peer):
    peer.replies = [[says("Hm", "reasoning_content"), says("[b]\x1b"), says("]0;x\x07é"), STOP]]
    result = run("chat", peer.url, input="Hi\n")
    assert (result.stdout, result.stderr) == ("[b]\\x1b]0;x\\x07é\n", "Hm\n")


@pytest.mark.parametrize(
    ("end", "path", "model"),
    [
        ("/", "/v1", "only"),
        ("/v1/", "/v1", "only"),
        ("/v1/chat/completions", "/v1", "only"),
        ("/v2/models/routed/infer", "/v2/models/routed/infer_stream", "routed"),
    ],
)
def test_urls_as_people_write_them(peer, end, path, model):
    run("chat", peer.url.removeprefix("http://") + end, input="Hi\n")
    assert (peer.heard[0]["path"], peer.heard[0]["model"]) == (f"{path}/chat/completions", model)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ({"names": ["a", "b"]}, "several models; set --model to 'a' or 'b'"),
        ({"names": []}, "no model loaded"),
        ({"status": 401}, "wants an API key; set MLSERVER_LLM_API_KEY"),
        ({"status": 404}, "has no OpenAI routes"),
        (
            {"replies": [{"error": {"message": "Long.", "code": "context_length_exceeded"}}]},
            "/clear",
        ),
        ({"replies": [[says("A"), {"error": {"message": "It died."}}]]}, "It died."),
        ({"replies": [[says("A")]]}, "ended before the reply did"),
        ({"replies": [[{"outputs": []}]]}, "does not speak OpenAI's format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failure_is_named(peer, script, cause):
    vars(peer).update(script)
    result = run("chat", peer.url, input="Hi\n")
    assert (result.exit_code, cause in result.stderr) == (1, True), result.output


def test_no_server():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        result = run("chat", f"127.0.0.1:{bound.getsockname()[1]}")
    assert (result.exit_code, "No server answers" in result.output) == (1, True)


def test_in_a_terminal_it_streams_and_outlives_ctrl_c_and_a_refusal(peer):
    peer.replies = [[says("Once upon"), WAIT], {"error": "Not that."}]
    with contextlib.closing(Terminal("chat", peer.url)) as terminal:
        terminal.read_until(">>> ")
        terminal.type("Tell\n")
        terminal.read_until("Once upon")
        terminal.process.send_signal(signal.SIGINT)
        assert peer.left.wait(60)
        for message, shown in (("Refused", "Not that."), ("More", "Yes.")):
            terminal.read_until(">>> ")
            terminal.type(f"{message}\n")
            terminal.read_until(shown)
        terminal.read_until(">>> ")
        terminal.type("/exit\n")
        assert terminal.process.wait(60) == 0
    assert contents(peer)[-1] == ["Tell", "Once upon", "More"]
