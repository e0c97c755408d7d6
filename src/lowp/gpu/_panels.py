"""The layout that `prepare` gives B: panels of four columns, each a run of 4x4 squares down the whole depth.

    columns   0-3  4-7
    depth 0-3 [0]  [3]      A float square is four rows, for multiply-adds across columns.
          4-7 [1]  [4]      An 8-bit square is four columns, for dot4I8Packed along the depth.
         8-11 [2]  [5]

Edges are padded to whole squares, so a kernel loads one with no shifting, masking or transposing.
"""

from __future__ import annotations

import numpy as np

from lowp.gpu._blocks import View
from lowp.gpu._device import round_up


def panel_bytes(k: int, n: int, dtype: np.dtype) -> int:
    return round_up(k, 4) * round_up(n, 4) * dtype.itemsize


def panel_view(batch_axes: int, k: int, dtype: np.dtype) -> View:
    return View(16 * dtype.itemsize, (*[0] * batch_axes, 0, 1, round_up(k, 4) // 4), grain=4)


def to_panels(b: np.ndarray) -> np.ndarray:
    k, n = b.shape
    # The kernels subtract 128 from uint8, and padding must come out as zero.
    padded = np.full((round_up(k, 4), round_up(n, 4)), 128 if b.dtype == np.uint8 else 0, b.dtype)
    padded[:k, :n] = b
    squares = padded.reshape(padded.shape[0] // 4, 4, padded.shape[1] // 4, 4)
    return squares.transpose((2, 0, 1, 3) if b.dtype.kind == "f" else (2, 0, 3, 1))
