"""Weights and KV caches in the kernels' layouts, in memory of their own."""

import contextlib
import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from mlserver_llm.kernels.batch import BLOCK_SIZE
from mlserver_llm.kernels.native import abi

_REGION_BYTES = 256 << 20
_CACHE_LINE = 64


class Arena:
    """Zeroed memory that becomes resident as it is touched, on huge pages where there are any.

    The kernels hold bare addresses into it, which stay valid as long as the arena does.
    """

    def __init__(self) -> None:
        self._regions: list[Tensor] = []
        self._rest = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            region = mmap.mmap(-1, max(size, _REGION_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):
                region.madvise(mmap.MADV_HUGEPAGE)
            self._rest = torch.frombuffer(region, dtype=torch.uint8)
            self._regions.append(self._rest)
        taken, self._rest = self._rest[:size], self._rest[_round_up(size, _CACHE_LINE) :]
        return taken.view(dtype).view(shape)

    def floats(self, values: Tensor | None) -> int | None:
        """The address of a float32 copy."""
        if values is None:
            return None
        return self.zeros(tuple(values.shape), torch.float32).copy_(values).data_ptr()

    def matrix(self, parts: Sequence[Tensor], bias: Tensor | None = None) -> abi.Matrix:
        """Packs `[outputs, inputs]` weights, one after another, as one layer of their dtype."""
        if any(len(part) % abi.PANEL for part in parts[:-1]):
            parts = [torch.cat(list(parts))]
        outputs = sum(map(len, parts))
        matrix, panels, biases = self._panels(parts[0], outputs, abi.PANEL, bias is not None)
        first = 0
        for part in parts:
            first += _fill(panels[first:], _lanes(part))
        if bias is not None:
            _fill(biases, bias[:, None])
        return matrix

    def gated_matrix(self, gate: Tensor, up: Tensor, bias: Tensor | None = None) -> abi.Matrix:
        """Packs both halves of a SwiGLU into each panel. `bias` is the gate's, then the up's."""
        matrix, panels, biases = self._panels(gate, len(gate), abi.PANEL // 2, bias is not None)
        for half, weight in zip(panels.chunk(2, dim=2), (gate, up), strict=True):
            _fill(half, _lanes(weight))
        if bias is not None:
            for half, values in zip(biases.chunk(2, dim=2), bias.chunk(2), strict=True):
                _fill(half, values[:, None])
        return matrix

    def kv_cache(self, blocks: int, heads: int, head_size: int, dtype: torch.dtype) -> int:
        """The address of one layer's cache."""
        return self.zeros((blocks, heads, 2, BLOCK_SIZE, head_width(head_size)), dtype).data_ptr()

    def _panels(
        self, like: Tensor, outputs: int, outputs_per_panel: int, biased: bool
    ) -> tuple[abi.Matrix, Tensor, Tensor]:
        """An empty matrix, with its weights and biases as `[panels, lanes, columns]`."""
        count, inputs, lanes = -(-outputs // outputs_per_panel), like.shape[1], _lanes(like[:1])
        panels = self.zeros((count, lanes.shape[1], abi.PANEL), lanes.dtype)
        biases = self.zeros((count if biased else 0, 1, abi.PANEL), torch.float32)
        bias = biases.data_ptr() if biased else None
        matrix = abi.Matrix(panels.data_ptr(), bias, abi.FORMATS[like.dtype], inputs, outputs)
        return matrix, panels, biases


def head_width(head_size: int) -> int:
    """Elements that the cache keeps for one key or value."""
    return _round_up(head_size, abi.HEAD_ALIGNMENT)


def _round_up(value: int, step: int) -> int:
    return value + -value % step


def _lanes(weight: Tensor) -> Tensor:
    """Rows of whole groups, in the units that a vector lane holds: bfloat16 goes in pairs."""
    if short := -weight.shape[1] % abi.GROUP:
        weight = pad(weight, (0, short))
    return weight.view(torch.int32) if weight.dtype == torch.bfloat16 else weight


def _fill(panels: Tensor, rows: Tensor) -> int:
    """Turns rows into the panels' columns, with no copy between. Returns the panels filled."""
    width = panels.shape[2]
    whole, rest = divmod(len(rows), width)
    panels[:whole] = rows[: whole * width].unflatten(0, (whole, width)).transpose(1, 2)
    if rest:
        panels[whole, :, :rest] = rows[-rest:].T
    return whole
