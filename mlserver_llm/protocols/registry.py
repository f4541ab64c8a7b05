"""The loaded models, by name. MLServer sends a custom route's calls to just one of them."""

from mlserver_llm.generation.generator import Generator

# A reload adds the new model before it removes the old, so a name can be here twice.
_loaded: list[tuple[str, str | None, Generator]] = []


def add(name: str, version: str | None, generator: Generator) -> None:
    _loaded.append((name, version, generator))


def remove(generator: Generator) -> None:
    _loaded[:] = [entry for entry in _loaded if entry[2] is not generator]


def models() -> dict[str, Generator]:
    """For each name, the version that v2 serves by default, as loaded last."""
    oldest_first = sorted(_loaded, key=lambda entry: _recency(entry[1]))
    return {name: generator for name, _, generator in oldest_first}


def _recency(version: str | None) -> tuple[int, int, str]:
    if version is None:
        return 2, 0, ""
    return (0, int(version), "") if version.isdecimal() else (1, 0, version)
