import openai
import pytest

QUESTION = "What is the capital of France?"


@pytest.fixture
def create(server):
    with openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="none", max_retries=0, _strict_response_validation=True
    ) as client:

        def create(content=QUESTION, **options):
            defaults = {"messages": [{"role": "user", "content": content}], "max_tokens": 20}
            return client.chat.completions.create(**{"model": "chat", **defaults, **options})

        yield create


def test_whole_and_streamed_with_usage(create):
    options = {"temperature": 0, "extra_body": {"ignore_eos": True}}
    reply = create(**options)
    assert "Paris" in reply.choices[0].message.content
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (37, 20)

    *chunks, last = create(stream=True, stream_options={"include_usage": True}, **options)
    assert len(chunks) > 3
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(c.choices[0].delta.content for c in chunks) == reply.choices[0].message.content
    assert [c.choices[0].finish_reason for c in chunks[-2:]] == [None, "length"]
    assert (last.choices, last.usage.total_tokens) == ([], 57)
    assert last.usage.prompt_tokens_details.cached_tokens == 32


def test_logprobs_whole_and_streamed(create):
    options = {"temperature": 0, "max_tokens": 5, "logprobs": True, "top_logprobs": 3}
    [choice] = create(**options).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    for entry in entries:
        best, _, _ = entry.top_logprobs
        assert (best.token, best.logprob) == (entry.token, entry.logprob)
    chunks = create(stream=True, **options)
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == entries


def test_it_samples_by_default_and_a_seed_repeats(create):
    texts = [create("Invent a word.", seed=seed).choices[0].message.content for seed in (1, 2, 1)]
    assert texts[0] == texts[2] != texts[1]


def test_the_body_chooses_the_model(create):
    assert create("hi", model="tiny").usage.prompt_tokens == len("user: hiassistant:") + 2
    with pytest.raises(openai.NotFoundError, match="'absent' is not loaded"):
        create(model="absent")


def test_text_parts_and_null_content_render_as_plain_strings(create):
    def reply(first, second):
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
        messages = [
            {"role": "user", "content": first},
            {"role": "assistant", "content": second, "tool_calls": [call]},
            {"role": "tool", "content": "Paris", "tool_call_id": "1"},
        ]
        done = create(messages=messages, temperature=0)
        return done.usage.prompt_tokens, done.choices[0].message.content

    parts = [{"type": "text", "text": text} for text in ("Tell me:", QUESTION)]
    assert reply(parts, None) == reply(f"Tell me:\n{QUESTION}", "")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"messages": []}, "`messages`"),
        ({"messages": [{"role": "user", "contnet": "hi"}]}, "needs `content`"),
        ({"content": 5}, "`messages.0.content`"),
        ({"content": [{"type": "image_url", "image_url": {}}]}, "image_url"),
        ({"content": "a" * 300, "model": "tiny"}, "318 tokens"),
        ({"temperature": -1}, "`temperature`"),
        ({"n": 0}, "`n`"),
        ({"top_logprobs": 2}, "`top_logprobs`"),
        ({"max_tokens": 0}, "`max_tokens`"),
    ],
)
def test_bad_input_is_400_before_any_stream_starts(create, options, named, stream):
    with pytest.raises(openai.BadRequestError, match=named) as caught:
        create(stream=stream, **options)
    assert caught.value.type == "invalid_request_error"


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"messages": "\\ud800"}', b"[" * 10_000])
def test_a_body_that_is_no_json_object(server, body):
    response = server.http.post("/v1/chat/completions", content=body)
    assert response.status_code == 400
    assert "body" in response.json()["error"]["message"]
