"""A stand-in for the OpenAI translator in Seldon Core 2's agent, as strict as that is."""

import json
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

from tests.support.loopback import listening
from tests.support.server import output, tensor

LONGEST_EVENT = 64 * 1024


def _encode(value):
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def _cells(message):
    content = message.get("content")
    parts = content if isinstance(content, list) else [{"type": "text", "text": content or ""}]
    return {
        "role": message["role"],
        "content": [_encode(part[part["type"]]) for part in parts],
        "type": [part["type"] for part in parts],
        "tool_calls": [_encode(call) for call in message.get("tool_calls", [])],
        "tool_call_id": message.get("tool_call_id") or "",
    }


def translate(body):
    """An OpenAI chat request, as a v2 one."""
    rest = json.loads(_encode(body))
    rest.pop("model", None)
    messages = list(map(_cells, rest.pop("messages")))
    columns = {}
    for name, first in messages[0].items():
        if len(messages) == 1:
            columns[name] = first if isinstance(first, list) else [first]
        else:
            columns[name] = [_encode(message[name] or "") for message in messages]
    tools = rest.pop("tools", None) or []
    columns["tools"] = list(map(_encode, tools))
    for name in ("tool_choice", "parallel_tool_calls"):
        if name in rest:
            columns[name] = [_encode(rest.pop(name))] * bool(tools)
    inputs = [tensor(name, data) for name, data in columns.items() if any(data)]
    return {"inputs": inputs, "parameters": {"kwargs": rest, "llm_parameters": rest}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        name, verb = re.fullmatch("/v2/models/(.+)/(.+)/chat/completions", self.path).groups()
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        headers = {k: v for k, v in self.headers.items() if k.lower() != "content-length"}
        path = f"/v2/models/{name}{self.server.suffix}/{verb}"
        with self.server.http.stream("POST", path, json=translate(body), headers=headers) as reply:
            self.send_response(200 if reply.is_success else 500)
            self.send_header("Content-Type", reply.headers["Content-Type"])
            self.end_headers()
            if verb == "infer":
                self.wfile.write(output(json.loads(reply.read()), "output_all")[0].encode())
                return
            for line in filter(None, reply.iter_lines()):
                if len(line.encode()) >= LONGEST_EVENT:
                    return
                [text] = output(json.loads(line.removeprefix("data: ")), "output_all")
                self.wfile.write(f"data: {text}\n\n".encode())

    def log_message(self, *_):
        pass


@contextmanager
def running(server, suffix=""):
    """Gives the URL that stands for the cluster's. Core 2 puts a suffix on a model's name."""
    with listening(_Handler) as proxy:
        proxy.http, proxy.suffix = server.http, suffix
        yield proxy.url
