"""One checkout's engine, in a process of its own. It runs with that checkout first on the path.

Each line of input is a JSON list of jobs to add. It then takes one step, and answers with the
step's seconds and how many jobs it ended.
"""

import json
import os
import sys
import time
from typing import cast

from mlserver_llm.backends import build_engine
from mlserver_llm.contract import Engine, EngineConfig, Job, Sampling


def main(settings: str) -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # some libraries print as they load
    engine = cast(Engine, build_engine(EngineConfig(**json.loads(settings))))
    for line in sys.stdin:
        for number, prompt, new_tokens in json.loads(line):
            engine.submit(Job(number, prompt, Sampling(new_tokens, ignore_eos=True)))
        began = time.perf_counter()
        events = engine.step()
        seconds = time.perf_counter() - began
        if error := next((event.error for event in events if event.error), None):
            sys.exit(error)
        print(json.dumps([seconds, sum(event.is_last for event in events)]), file=answers)


if __name__ == "__main__":
    main(sys.argv[1])
