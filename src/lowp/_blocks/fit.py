"""Quantizing floats to blocks, with a search for the scale that leaves each block the least squared error.

Each error is weighted by its value's magnitude. Unweighted, the search clips large weights, which matter most.
"""

from __future__ import annotations

import numpy as np

from lowp._float_mode import in_default_float_mode
from lowp._spec.blocks import QUAD, RUN, BlockArrays, column_chunks, pack_codes, stored_bits
from lowp._spec.checks import check_finite

# Each trial puts a block's extreme value this far past the lowest code. The first is Q4_0's rule; the rest are guesses.
_OVERSHOOTS = (0.0, -1.0, -0.75, -0.5, -0.25, 0.25, 0.5, 0.75, 1.0)
# A layer whose largest scale lies outside these keeps float32 scales, since float16 would lose it digits or range.
_FLOAT16_SCALES = (2.0**-14, 2.0**14)


@in_default_float_mode
def fit_blocks(w: np.ndarray, bits: int, block_size: int) -> BlockArrays:
    """For floats (K, N). It works on a few columns at a time, and never copies the whole."""
    (k, n), lowest = w.shape, -(2 ** (bits - 1))
    peak = float(np.abs(check_finite("w", [w.min(initial=0), w.max(initial=0)])).max())
    narrow = peak == 0 or _FLOAT16_SCALES[0] <= peak / -lowest <= _FLOAT16_SCALES[1]
    kept_bits, count, length = stored_bits(2**bits - 1), -(-k // block_size), min(block_size, k)
    codes = np.empty((n, -(-k // RUN), QUAD * kept_bits), np.uint8)
    scale = np.empty((n, count), np.float16 if narrow else np.float32)
    with np.errstate(under="ignore", over="ignore"):
        for columns in column_chunks(k, n) if k else ():
            values = np.pad(w[:, columns].astype(np.float32), [(0, count * length - k), (0, 0)])
            found, scales = _fit(values.reshape(count, length, -1).transpose(1, 0, 2), lowest, scale.dtype)
            stored = (found - lowest).astype(np.uint8).transpose(2, 1, 0).reshape(values.shape[::-1])
            codes[columns], scale[columns] = pack_codes(stored[:, :k], kept_bits), scales.T
    return BlockArrays(codes, k, block_size, lowest, scale)


def _fit(blocks: np.ndarray, lowest: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The codes and scales for blocks that run along the first axis, where NumPy sums them quickest."""
    values = np.ascontiguousarray(blocks).reshape(len(blocks), -1)
    low, high = values.min(axis=0), values.max(axis=0)
    extreme = np.where(-low > high, low, high)
    unit = np.where(extreme == 0, np.float32(1), extreme)
    relative, codes = values / unit, np.empty_like(values)  # at most 1, so that no square overflows
    importance = np.abs(relative)

    def round_to_codes(scaled: np.ndarray) -> np.ndarray:
        return np.clip(np.rint(scaled, out=scaled), lowest, -lowest - 1, out=scaled)

    best_scale, best_gain = np.zeros(len(unit), dtype), np.zeros(len(unit))
    for overshoot in _OVERSHOOTS:
        round_to_codes(np.multiply(relative, np.float32(lowest - overshoot), out=codes))
        weighted = codes * importance
        along, square = (np.einsum("ij,ij->j", weighted, other).astype(np.float64) for other in (relative, codes))
        scale = (along / np.maximum(square, 1) * unit).astype(dtype)  # least squares, for these codes
        ratio = scale.astype(np.float64) / unit
        gain = ratio * (2 * along - ratio * square)  # how far the squared error is below that of zeros
        best_scale, best_gain = np.where(gain > best_gain, scale, best_scale), np.fmax(gain, best_gain)
    round_to_codes(np.divide(values, np.where(best_scale == 0, np.inf, best_scale).astype(np.float32), out=codes))
    return codes.reshape(blocks.shape), best_scale.reshape(blocks.shape[1:])
