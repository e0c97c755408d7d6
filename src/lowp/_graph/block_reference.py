"""The product with block weights, in NumPy. Every kernel gives these bits; docs/blocks.md says the same in words."""

from __future__ import annotations

import math

import numpy as np

from lowp._float_mode import in_default_float_mode
from lowp._graph.primitives import fma
from lowp._spec.blocks import LARGEST_X, LEAST_PEAK, RUN, BlockArrays


def round_runs(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For float32 (M, K): the codes, (M, K in whole runs), and each run's step."""
    runs = np.pad(x, [(0, 0), (0, -x.shape[1] % RUN)]).reshape(len(x), -(-x.shape[1] // RUN), RUN)
    peak, largest = np.abs(runs).max(axis=2), np.float32(LARGEST_X)
    codes = np.rint(runs * (largest / np.maximum(peak, np.float32(LEAST_PEAK)))[..., None])
    step = np.where(peak < LEAST_PEAK, np.float32(0), peak / largest)
    step[~np.isfinite(peak)] = np.nan
    return np.nan_to_num(codes).reshape(len(x), runs.shape[1] * RUN), step


@in_default_float_mode
def block_product(x: np.ndarray, weights: BlockArrays, bias: np.ndarray | None) -> np.ndarray:
    k, n = weights.shape
    segment = weights.segment
    with np.errstate(all="ignore"):
        x_codes, steps = round_runs(x.astype(np.float32).reshape(math.prod(x.shape[:-1]), k))
        codes = weights.integers().astype(np.float32)
        scale, *offset = weights.terms(segment)
        total = np.full((len(x_codes), n), 0 if bias is None else bias, np.float32)
        for index, first in enumerate(range(0, codes.shape[1], segment)):
            span, step = slice(first, first + segment), steps[:, first // RUN, None]
            sums = x_codes[:, span] @ codes[:, span].T  # exact, since they stay below 2**24
            total = fma(sums * scale[:, index], step, total)
            if offset:
                total = fma(offset[0][:, index], x_codes[:, span].sum(axis=1, keepdims=True) * step, total)
    return total.reshape(*x.shape[:-1], n)
