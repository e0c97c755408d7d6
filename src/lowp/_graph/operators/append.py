"""A cache of keys or values with new rows, where each member of the batch has a length of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from lowp._cpu.kernels import Kernel
from lowp._cpu.ops import append
from lowp._graph import build
from lowp._graph.ops import Native, Operator
from lowp._graph.primitives import FLOAT32, INT32
from lowp._graph.sizes import Size
from lowp._graph.tensor import Tensor, make
from lowp._spec.checks import check_dtype


def appended(past: Tensor, new: Tensor, counts: Tensor, length: Size) -> Tensor:
    """`past`, `new` and the result are (batch, heads, rows, size). `counts` broadcasts to (batch, 1, 1, 1)."""
    for operand, dtype in (past, FLOAT32), (new, FLOAT32), (counts, INT32):
        check_dtype("an operand of a cache", operand.dtype, [dtype])
    batch, heads, _, size = new.shape
    if past.ndim != 4 or (*past.shape[:2], past.shape[3]) != (batch, heads, size) or length < new.shape[2]:
        raise ValueError(
            f"a cache of shape {past.shape} cannot take rows of shape {new.shape} and have {length} rows; "
            "check the model's inputs"
        )
    inputs = past, new, build.broadcast(counts, (batch, heads, 1, 1))
    return make(Append(), inputs, (batch, heads, length, size), FLOAT32)


@dataclass(frozen=True, eq=False)
class Append(Operator):
    """The first `count` rows of the past, then the new rows, then zeros. A count that does not fit is an IndexError."""

    def define(self, inputs: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
        past, new, counts = inputs
        result, rows = np.zeros(shape, FLOAT32), new.shape[2]
        most = min(past.shape[2], shape[2] - rows)
        for head in np.ndindex(shape[:2]) if result.size else ():
            if not 0 <= (count := counts[head].item()) <= most:
                raise IndexError(f"an index must be from 0 to {most}, but is {count}; check the model's inputs")
            result[head][: count + rows] = np.concatenate([past[head][:count], new[head]])
        return result

    def prepare(self, kernel: Kernel, tensor: Tensor) -> Native:
        return Native("append", partial(append.lower, kernel.isa), form=Append)

    def contiguous_axis(self, number: int) -> int | None:
        return -1
