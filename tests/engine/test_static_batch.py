import dataclasses
import queue

import torch
import transformers

from mlserver_llm.contract import Capabilities
from mlserver_llm.engine.static_batch import StaticBatchEngine
from tests.support.engines import build, job, run, run_events
from tests.support.models import VOCAB, random_ids, save_tiny


class Paced:
    """Takes a step only when the test allows one."""

    continues_prompt = True

    def __init__(self, allowed=0):
        self.permits, self.batches = queue.SimpleQueue(), []
        self.allow(allowed)

    def allow(self, steps):
        for _ in range(steps):
            self.permits.put(None)

    def generate(self, prompts, steps, choose):
        self.batches.append([len(prompt) for prompt in prompts])
        if [13] in prompts:
            raise RuntimeError("private detail")
        for _ in range(steps):
            self.permits.get(timeout=30)
            if not any(choose(torch.tensor([[0.0, 1.0]] * len(prompts)))):
                return


def engine_over(model, budget=1000):
    return StaticBatchEngine(model, Capabilities(1000, 2, max_num_seqs=3), budget)


def next_jobs(engine):
    for _ in range(2000):
        if events := engine.step():
            return [event.job for event in events]
    raise AssertionError("no event came")


def test_rows_stream_and_are_cancelled_one_by_one():
    engine = engine_over(model := Paced(allowed=1))
    engine.submit(job(0, [1], 500))
    engine.submit(job(1, [1], 500))
    assert next_jobs(engine) == [0, 1]
    engine.cancel(0)
    model.allow(1)
    assert next_jobs(engine) == [1]
    engine.cancel(1)
    model.allow(1)
    engine.close()
    assert model.permits.empty()


def test_batches_keep_to_the_limits():
    engine = engine_over(model := Paced(allowed=99), budget=100)
    run(engine, [job(i, [1] * length, 2) for i, length in enumerate([1, 2, 3, 4, 60, 200])])
    assert model.batches == [[1, 2, 3], [4], [60], [200]]


def test_a_long_reply_does_not_shut_out_a_newcomer():
    engine = engine_over(model := Paced(allowed=1))
    engine.submit(job(0, [1], 900))
    assert next_jobs(engine) == [0]
    engine.submit(job(1, [1, 1], 1))
    model.allow(999)
    while 1 not in next_jobs(engine):
        pass
    engine.close()
    assert model.batches == [[1], [129, 2]]


def test_a_failed_batch_fails_only_the_row_at_fault():
    engine = engine_over(Paced(allowed=99))
    before, [event], after = run_events(engine, [job(0, [1], 2), job(1, [13]), job(2, [1], 2)])
    assert event.error == "A model step failed with RuntimeError."
    assert [[e.tokens for e in own] for own in (before, after)] == [[[1], [1]]] * 2


def test_rows_of_different_lengths_each_reach_the_end_of_the_context(tmp_path):
    sizes = {"n_embd": 32, "n_head": 2, "n_layer": 1, "n_positions": 48}
    save_tiny(tmp_path, transformers.GPT2Config(vocab_size=VOCAB, **sizes))
    jobs = [job(n, random_ids(n), 48 - n) for n in (2, 30, 47)]
    assert run(build(tmp_path, runner="generate")[0], jobs) == run(build(tmp_path)[0], jobs)


def test_an_encoder_decoder_resumes_by_retracing_its_reply(tmp_path):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=VOCAB, decoder_start_token_id=0, **sizes)
    save_tiny(tmp_path, config, auto=transformers.AutoModelForSeq2SeqLM)
    engine, _ = build(tmp_path)
    whole = job(0, random_ids(9), 20, temperature=1.0, seed=1)
    [tokens] = run(engine, [whole])
    assert run(engine, [dataclasses.replace(whole, id=1, generated=tokens[:8])]) == [tokens[8:]]
