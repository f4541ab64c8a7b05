import pytest
import torch
import transformers

from tests.support.models import SMOL, random_ids
from tests.support.server import chat, completion, output, tensor


def by_transformers(name, ids, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    mask = torch.ones(1, len(ids), dtype=torch.long)
    rows = model.generate(torch.tensor([ids]), attention_mask=mask, do_sample=False, **options)
    return rows[:, len(ids) :].tolist()


@pytest.mark.parametrize("length_penalty", [1.0, 0.0, 2.5])
@pytest.mark.parametrize("seed", range(3))
def test_every_beam_is_transformers_own(server, tiny_llama, seed, length_penalty):
    ids = random_ids(9, seed)
    # End tokens that the model does say, so that beams end at different lengths.
    [greedy] = by_transformers(tiny_llama, ids, max_new_tokens=6, eos_token_id=None)
    options = {"num_beams": 4, "num_return_sequences": 3, "length_penalty": length_penalty}
    options |= {"max_new_tokens": 10, "eos_token_id": [greedy[2], greedy[5]]}
    expected = by_transformers(tiny_llama, ids, **options)

    body = {"inputs": [tensor("prompt", ids, datatype="INT64")], "parameters": {"kwargs": options}}
    tokenizer, ends = (
        transformers.AutoTokenizer.from_pretrained(tiny_llama),
        options["eos_token_id"],
    )
    lengths = [next((i for i, t in enumerate(row) if t in ends), 10) for row in expected]
    reply = server.infer("tiny", body)
    assert reply["parameters"]["completion_tokens"] == sum(min(n + 1, 10) for n in lengths)
    assert output(reply, "finish_reason") == ["length" if n == 10 else "stop" for n in lengths]
    for text, row, length in zip(output(reply, "text"), expected, lengths, strict=True):
        whole = tokenizer.decode(row[:length], skip_special_tokens=True)
        assert text.replace("\ufffd", "") == whole.replace("\ufffd", "")


def test_a_real_model_through_openais_route(server):
    prompt, tokenizer = "Yesterday my friend and", transformers.AutoTokenizer.from_pretrained(SMOL)
    [expected] = by_transformers(SMOL, tokenizer.encode(prompt), num_beams=3, max_new_tokens=8)

    def text(**options):
        body = {"model": "chat", "prompt": prompt, "max_tokens": 8, **options}
        return server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]

    assert text(num_beams=3) == tokenizer.decode(expected) != text(temperature=0)


def test_an_encoder_decoder(server):
    body = chat("The house is wonderful.", num_beams=2)
    body["inputs"].append(tensor("language", ["German"]))
    assert output(server.infer("t5", body))[0].startswith("Das Haus ist")


@pytest.mark.parametrize(
    ("kwargs", "why"),
    [
        ({"num_beams": 2, "temperature": 0.5}, "`temperature`"),
        ({"num_beams": 2, "n": 3}, "greater than `num_beams`"),
        ({"num_beams": 2, "regex": "a"}, "structured output"),
        ({"num_beams": 17}, "`num_beams`"),
        ({"length_penalty": 2}, "needs `num_beams`"),
    ],
)
def test_what_beams_cannot_do_is_refused(server, kwargs, why):
    response = server.post("tiny", completion("a", **kwargs))
    assert (response.status_code, why in response.text) == (422, True)


def test_beams_cannot_stream(server):
    [chunk] = server.stream("tiny", completion("a", num_beams=2))
    assert chunk["parameters"]["error"] == "`num_beams` above 1 can't go with a stream."
