from typing import Literal

import pydantic
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

QUESTION = "What is the capital of France?"


@pytest.fixture(params=["direct", "core2"])
def connect(request, server, core2):
    def connect(model="chat", verb="infer", **options):
        urls = {"direct": f"{server.url}/v1", "core2": f"{core2}/v2/models/{model}/{verb}"}
        options = {"temperature": 0, "max_tokens": 60, "max_retries": 0, **options}
        return ChatOpenAI(model=model, base_url=urls[request.param], api_key="none", **options)

    return connect


def test_invoke_and_stream(connect):
    reply = connect().invoke(QUESTION)
    assert ("Paris" in reply.content, reply.usage_metadata["input_tokens"]) == (True, 37)
    first, *rest = connect(verb="infer_stream", stream_usage=True).stream(QUESTION)
    streamed = sum(rest, first)
    assert streamed.content == reply.content
    assert streamed.usage_metadata["total_tokens"] == reply.usage_metadata["total_tokens"]


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_structured_output(connect, method):
    class Capital(pydantic.BaseModel):
        city: Literal["Paris", "Tokyo"]

    assert connect().with_structured_output(Capital, method=method).invoke(QUESTION).city == "Paris"


def test_a_tool_round_trip(connect, script):
    @tool
    def double(number: int) -> int:
        """Doubles a number."""
        return 2 * number

    line = '<tool_call>{"name": "double", "arguments": {"number": 21}}</tool_call>'
    heard = script("hermes", line, "Done.")
    model = connect("hermes", max_tokens=100).bind_tools([double])
    messages = [HumanMessage("Twice 21?")]
    messages.append(model.invoke(messages))
    messages.append(double.invoke(*messages[-1].tool_calls))
    assert model.invoke(messages).content == "Done."
    assert heard[1]["text"].endswith(": 42</s>assistant:")


def test_an_error_keeps_its_message(connect):
    with pytest.raises(Exception, match="`top_p`"):
        connect(top_p=3).invoke(QUESTION)
