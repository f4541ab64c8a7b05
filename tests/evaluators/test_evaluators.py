"""guidellm and lm-evaluation-harness, as they come. `make test-evaluators` installs them."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.models import SMOL
from tests.support.server import serving, write_settings

pytestmark = pytest.mark.evaluators

FACTS = [
    ("The capital of France is", "Paris", "Rome", "a cheese"),
    ("Water freezes into", "ice", "steam", "sand"),
    ("The opposite of hot is", "cold", "warm", "blue"),
    ("Seven times eight is", "56", "54", "64"),
    ("A week has", "seven days", "ten days", "nine days"),
    ("The capital of Australia is", "Canberra", "Sydney", "Melbourne"),
    ("In Japanese, a cat is called", "猫", "犬", "鳥"),
    ("Bees make", "honey", "milk", "silk"),
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "options",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "score": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{start}} {{options[0]}}.",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": " {{options[0]}}",
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_settings(root / "chat", {"model": SMOL, "dtype": "float32"})
    with serving(root, tmp_path_factory.mktemp("work"), ["chat"]) as running:
        yield running


def run(program, *arguments, folder):
    command = [Path(os.environ["EVALUATORS_BIN"], program).absolute(), *arguments]
    env = os.environ | {"HF_DATASETS_CACHE": str(folder / "cache"), "no_proxy": "127.0.0.1"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]


def test_guidellm_completes_every_request(server, tmp_path):
    run(
        *("guidellm", "run", f"--backend=kind=openai_http,target={server.url}"),
        *("--profile=kind=concurrent,streams=4", "--constraint=kind=max_requests,count=12"),
        f"--tokenizer=kind=huggingface_auto,model={SMOL}",
        "--data=kind=synthetic_text,prompt_tokens=40,output_tokens=20",
        "--output=kind=json,path=report.json",
        folder=tmp_path,
    )
    [benchmark] = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    metrics = benchmark["metrics"]
    assert (metrics["request_totals"]["successful"], metrics["request_totals"]["errored"]) == (
        12,
        0,
    )
    assert metrics["output_token_count"]["successful"]["mean"] == 20


def test_lm_eval_scores_as_with_transformers(server, tmp_path):
    rows = (json.dumps({"start": start, "options": options}) for start, *options in FACTS)
    (tmp_path / "facts.jsonl").write_text("\n".join(rows))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "facts.jsonl"}}}
    for name, task in TASKS.items():
        task = {"task": name, **data, "test_split": "test", "doc_to_text": "start", **task}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task))

    def evaluate(model, arguments):
        run(
            *("lm_eval", "run", "--model", model, "--model_args", arguments, "--device", "cpu"),
            *("--include_path", ".", "--tasks", ",".join(TASKS), "--batch_size", "4"),
            *("--output_path", model, "--log_samples"),
            folder=tmp_path,
        )
        [report] = (tmp_path / model).rglob("results_*.json")
        [written] = (tmp_path / model).rglob("samples_write_*.jsonl")
        scores = {
            (task, metric): value
            for task, metrics in json.loads(report.read_text())["results"].items()
            for metric, value in metrics.items()
            if isinstance(value, float) and "stderr" not in metric
        }
        return scores, [json.loads(line)["resps"] for line in written.read_text().splitlines()]

    url = f"{server.url}/v1/completions"
    ours, our_texts = evaluate("local-completions", f"model=chat,tokenizer={SMOL},base_url={url}")
    theirs, their_texts = evaluate("hf", f"pretrained={SMOL},dtype=float32")
    assert (len(ours), our_texts) == (4, their_texts)
    assert ours == pytest.approx(theirs, rel=1e-4)
