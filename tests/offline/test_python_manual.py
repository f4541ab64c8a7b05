"""Runs the examples of docs/python.md. A comment after one is text that it must print."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest

import mlserver_llm

MANUAL = (Path(__file__).parents[2] / "docs/python.md").read_text()
_BETWEEN = "<next example>"


@pytest.mark.slow
def test_the_examples_as_a_script_without_a_main_guard(tmp_path):
    examples = re.findall("```python\n(.*?)```", MANUAL, re.DOTALL)
    (script := tmp_path / "job.py").write_text(f"print({_BETWEEN!r})\n".join(examples))
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    for example, printed in zip(examples, done.stdout.split(_BETWEEN), strict=True):
        for expected in re.findall("  # (.*)", example):
            assert expected in printed, example


def test_every_public_name_is_in_the_manual():
    fields = [*dataclasses.fields(mlserver_llm.Result), *dataclasses.fields(mlserver_llm.Usage)]
    methods = [name for name in vars(mlserver_llm.LLM) if not name.startswith("_")]
    names = [*mlserver_llm.__all__, *methods, *(field.name for field in fields)]
    assert [name for name in names if not re.search(f"`{name}[`(]", MANUAL)] == []
    assert all(getattr(mlserver_llm, name).__name__ == name for name in mlserver_llm.__all__)
