"""How weights are quantized, and their form in a state dict, which means the same on every CPU."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from lowp._blocks.fit import fit_blocks
from lowp._quantize import quantize
from lowp._spec.blocks import QUAD, RUN, BlockArrays, check_block_size, column_chunks, stored_bits
from lowp._spec.checks import check_finite, check_integer
from lowp.torch._arrays import as_array


class Codes(NamedTuple):
    """A layer's values. Each has a row for each output feature."""

    codes: np.ndarray
    scale: np.ndarray
    bias: np.ndarray | None


class Scheme(NamedTuple):
    bits: int = 8
    block_size: int | None = None  # None for one scale per output feature

    @classmethod
    def checked(cls, bits: Any, block_size: Any) -> Scheme:
        bits = check_integer("bits", bits, (2, 8))
        if block_size is None:
            return cls(bits, None if bits == 8 else RUN)
        return cls(bits, check_block_size(block_size))

    @property
    def key(self) -> str:
        """Not "weight", which a float model would load as if the codes were its values; nor any other scheme's."""
        return f"weight_int{self.bits}" + (f"_block{self.block_size}" if self.block_size else "")

    def block_shapes(self, k: int, n: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shapes of the codes and of the scales."""
        assert self.block_size
        return (n, -(-k // RUN), QUAD * stored_bits(2**self.bits - 1)), (n, -(-k // self.block_size))

    def blocks(self, k: int, codes: np.ndarray, scale: np.ndarray) -> BlockArrays:
        assert self.block_size
        return BlockArrays(codes, k, self.block_size, -(2 ** (self.bits - 1)), scale)

    def quantize(self, rows: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
        """The codes and scales that `Dense` gives weights (N, K), without a float32 copy of them all."""
        n, k = rows.shape
        if self.block_size:
            blocks = fit_blocks(_Columns(rows), self.bits, self.block_size)  # type: ignore[arg-type]
            return blocks.codes, blocks.scale
        codes, scale = np.empty((n, k), np.int8), np.empty(n, np.float32)
        for chunk in column_chunks(k, n):
            part = quantize(check_finite("weight", as_array(rows[chunk])), axis=0)
            codes[chunk], scale[chunk] = part.values, part.scale
        return codes, scale


class _Columns:
    """What `fit_blocks` reads of a (K, N) array. bfloat16 is widened only a few columns at a time."""

    def __init__(self, rows: torch.Tensor) -> None:
        self._rows, self.shape = rows, tuple(rows.shape[::-1])

    def min(self, initial: float) -> float:
        return self._rows.min().clamp(max=initial).item() if self._rows.numel() else initial

    def max(self, initial: float) -> float:
        return self._rows.max().clamp(min=initial).item() if self._rows.numel() else initial

    def __getitem__(self, index: tuple[slice, slice]) -> np.ndarray:
        return as_array(self._rows[index[::-1]]).T
