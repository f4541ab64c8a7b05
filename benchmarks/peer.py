"""A build of llama.cpp, with our model's weights in its formats."""

import os
import subprocess
from contextlib import AbstractContextManager
from pathlib import Path

import click

from benchmarks import servers
from benchmarks.to_gguf import write_gguf
from mlserver_llm.kernels.native.library import choose_isa

_FEATURES = {
    "avx2": ["AVX2", "FMA"],
    "avx512": ["AVX2", "AVX512", "AVX512_VNNI"],
    "avx512_bf16": ["AVX2", "AVX512", "AVX512_VNNI", "AVX512_BF16"],
}


class LlamaCpp:
    def __init__(self, server: str, model: str, folder: Path) -> None:
        self._server, self._model, self._folder = Path(server).expanduser().resolve(), model, folder
        self._check_build()

    def tool(self, name: str) -> Path:
        if not (path := self._server.with_name(name)).is_file():
            raise click.ClickException(f"{path} is missing; build llama.cpp's target {name}.")
        return path

    def gguf(self, kind: str) -> Path:
        path = self._folder / f"{kind}.gguf"
        if not path.exists() and kind == "BF16":
            write_gguf(self._model, path)
        elif not path.exists():
            command = [str(self.tool("llama-quantize")), str(self.gguf("BF16")), str(path), kind]
            subprocess.run(command, capture_output=True, check=True)
        return path

    def serve(self, kind: str, threads: int) -> AbstractContextManager[servers.Server]:
        command = [str(self._server), "-m", str(self.gguf(kind)), "-t", str(threads)]
        return servers.peer([*command, "-np", "16", "-c", "24576"])

    def _check_build(self) -> None:
        """Some packaged builds use only SSE3. Beating one of those would show nothing."""
        [port] = servers.free_ports(1)
        command = [str(self.tool(self._server.name)), "-v", "-m", os.devnull]
        command += ["--host", "127.0.0.1", "--port", str(port)]
        log = subprocess.run(command, capture_output=True, text=True, cwd=self._folder, timeout=60)
        for feature in _FEATURES.get(choose_isa() or "", []):
            if f" {feature} = 1" not in log.stdout + log.stderr:
                raise click.ClickException(
                    f"{self._server} does not report {feature}, which our kernels would use here. "
                    "Build llama.cpp with -DGGML_NATIVE=ON."
                )
