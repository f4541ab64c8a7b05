"""What the tests of OpenAI's clients share."""

import openai

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "maxLength": 20}},
            "required": ["city"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}


def strict_client(base_url, kind=openai.OpenAI):
    return kind(base_url=base_url, api_key="none", max_retries=0, _strict_response_validation=True)


def user(content):
    return [{"role": "user", "content": content}]


def gist(choice):
    """Reasoning, content, calls and finish reason."""
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
    reasoning = getattr(message, "reasoning_content", None)
    return reasoning or "", message.content or "", calls, choice.finish_reason


def streamed_gist(chunks):
    reasoning, content, calls, reasons = "", "", [], []
    for [choice] in (chunk.choices for chunk in chunks):
        reasoning += getattr(choice.delta, "reasoning_content", None) or ""
        content += choice.delta.content or ""
        reasons += filter(None, [choice.finish_reason])
        for call in choice.delta.tool_calls or []:
            assert bool(call.id) == bool(call.function.name) == (call.index == len(calls))
            name, before = calls.pop(call.index) if not call.id else (call.function.name, "")
            calls.append((name, before + call.function.arguments))
    [reason] = reasons
    return reasoning, content, calls, reason
