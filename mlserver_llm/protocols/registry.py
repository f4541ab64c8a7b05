"""The loaded models, by name. MLServer sends a custom route's calls to just one of them."""

from mlserver_llm.generation.generator import Generator

# A reload adds the new model before it removes the old, so a name can be here twice.
_loaded: list[tuple[str, Generator]] = []


def add(name: str, generator: Generator) -> None:
    _loaded.append((name, generator))


def remove(generator: Generator) -> None:
    _loaded[:] = [entry for entry in _loaded if entry[1] is not generator]


def models() -> dict[str, Generator]:
    """For each name, the one loaded last."""
    return dict(_loaded)
