"""A checkpoint's safetensors files, as one set of tensors."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from mlserver_llm.errors import LoadError


class TensorFiles:
    """Tensors are views of a mapped file, so copy those that are kept."""

    def __init__(self, model: str, paths: list[Path]) -> None:
        self.model = model
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._paths: dict[str, Path] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (not a dict)
                        self._paths[name] = path
                        self.shapes[name] = tuple(file.get_slice(name).get_shape())
            except (SafetensorError, OSError) as error:
                raise LoadError(f"{path} is damaged ({error}); copy it again.") from error

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self:
            raise LoadError(
                f"Model {self.model!r} lacks the tensor {name}; use a complete checkpoint."
            )
        return self.shapes[name]

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        stored = self.shape(name)
        if shape not in (None, stored):
            raise self.misfit(name, f"has shape {list(stored)}, not {list(shape or ())}")
        # Opened anew each time, so that the file's pages leave this process with the tensor.
        with safe_open(self._paths[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def misfit(self, name: str, problem: str) -> LoadError:
        return LoadError(
            f"The tensor {name} in {self._paths[name]} {problem}; use a checkpoint whose "
            "config.json matches its weights."
        )
