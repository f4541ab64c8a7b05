"""Gives a folder its name only once it is whole."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlserver_llm.errors import ConvertError


def check_destination(out: Path, overwrite: bool) -> None:
    if out.exists() and not out.is_dir():
        raise ConvertError(f"{out} is a file; name a folder.")
    if not out.exists() or not any(out.iterdir()):
        return
    if not overwrite:
        raise ConvertError(f"{out} is not empty; name a new folder, or pass --overwrite.")
    if not (out / "config.json").exists() or any(path.is_dir() for path in out.iterdir()):
        raise ConvertError(f"{out} holds more than a checkpoint, so it is not overwritten.")


@contextmanager
def whole_folder(out: Path, overwrite: bool) -> Iterator[Path]:
    """A folder to fill. It becomes `out` if the block succeeds, and is removed if not."""
    out.parent.mkdir(parents=True, exist_ok=True)
    tag = secrets.token_hex(4)
    partial, old = (out.with_name(f".{out.name}.{kind}-{tag}") for kind in ("partial", "old"))
    partial.mkdir()
    try:
        yield partial
        for path in partial.iterdir():
            # safetensors writes for the owner alone, and servers often run as another user.
            path.chmod(partial.stat().st_mode & 0o666)
            with path.open("rb") as file:
                os.fsync(file.fileno())
        # Again, since a conversion takes long enough for something else to appear there.
        check_destination(out, overwrite)
        if out.exists():
            out.rename(old)
        partial.rename(out)
    finally:
        if old.exists() and not out.exists():
            old.rename(out)
        for leftover in (partial, old):
            shutil.rmtree(leftover, ignore_errors=True)
