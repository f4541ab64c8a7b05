"""The worker's entry point, run by path so that it uses the server's own copy of this package."""

import importlib.util
import sys
from pathlib import Path

if __name__ == "__main__":
    here = Path(__file__).resolve().parent
    sys.path = [entry for entry in sys.path if entry != str(here)]
    spec = importlib.util.spec_from_file_location("mlserver_llm", here.parent / "__init__.py")
    assert spec and spec.loader
    sys.modules[spec.name] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)

    from mlserver_llm.worker.process import main

    main(channel_fd=int(sys.argv[1]))
