"""Weights and KV caches in the kernels' layouts, in memory of their own."""

import contextlib
import math
import mmap

import torch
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
        self._regions: list[torch.Tensor] = []
        self._rest = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            region = mmap.mmap(-1, max(size, _REGION_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):
                region.madvise(mmap.MADV_HUGEPAGE)
            self._rest = torch.frombuffer(region, dtype=torch.uint8)
            self._regions.append(self._rest)
        taken, self._rest = self._rest[:size], self._rest[_round_up(size, _CACHE_LINE) :]
        return taken.view(dtype).view(shape)

    def floats(self, values: torch.Tensor | None) -> int | None:
        """The address of a float32 copy."""
        if values is None:
            return None
        return self.zeros(tuple(values.shape), torch.float32).copy_(values).data_ptr()

    def matrix(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> abi.Matrix:
        """Packs a linear layer's `[outputs, inputs]` weight, in its own dtype."""
        return self._pack(weight, bias, outputs=len(weight))

    def gated_matrix(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> abi.Matrix:
        """Packs gate rows followed by up rows, so that each panel has both halves of a SwiGLU."""
        paired_bias = None if bias is None else _pair_halves(bias[:, None])[:, 0]
        return self._pack(_pair_halves(weight), paired_bias, outputs=len(weight) // 2)

    def kv_cache(self, blocks: int, heads: int, head_size: int, dtype: torch.dtype) -> int:
        """The address of one layer's cache."""
        return self.zeros((blocks, heads, 2, BLOCK_SIZE, head_width(head_size)), dtype).data_ptr()

    def _pack(self, weight: torch.Tensor, bias: torch.Tensor | None, outputs: int) -> abi.Matrix:
        rows, inputs = weight.shape
        if rows % abi.PANEL or inputs % abi.GROUP:
            weight = pad(weight, (0, -inputs % abi.GROUP, 0, -rows % abi.PANEL))
        lanes = weight.view(torch.int32) if weight.dtype == torch.bfloat16 else weight
        panels = lanes.unflatten(0, (-1, abi.PANEL)).transpose(1, 2)
        packed = self.zeros(tuple(panels.shape), panels.dtype).copy_(panels)
        padded_bias = None if bias is None else pad(bias, (0, -rows % abi.PANEL))
        return abi.Matrix(
            packed.data_ptr(), self.floats(padded_bias), abi.FORMATS[weight.dtype], inputs, outputs
        )


def head_width(head_size: int) -> int:
    """Elements that the cache keeps for one key or value."""
    return _round_up(head_size, abi.HEAD_ALIGNMENT)


def _round_up(value: int, step: int) -> int:
    return value + -value % step


def _pair_halves(rows: torch.Tensor) -> torch.Tensor:
    half_panel = abi.PANEL // 2
    halves = rows.unflatten(0, (2, -1))
    if short := -halves.shape[1] % half_panel:
        halves = pad(halves, (0, 0, 0, short))
    return halves.unflatten(1, (-1, half_panel)).transpose(0, 1).flatten(0, 2)
