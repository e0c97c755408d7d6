"""From ONNX's scales and biases to an output stage, with onnxruntime's order of operations."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from lowp._spec.stages import RAW_SUMS, Accumulator, Dequantize, FloatScale, Stage
from lowp.onnx._codes import Coding


class Epilogue(NamedTuple):
    """What turns a layer's sums into its result. Output channels are the last axis."""

    bias: np.ndarray | None = None
    stage: Stage = RAW_SUMS
    finish: Callable[[np.ndarray], np.ndarray] = np.asarray  # in NumPy: whatever the stage cannot do


def sum_scale(x_scale: np.ndarray, w_scale: np.ndarray, alpha: float) -> np.ndarray:
    """The real value of one unit of a sum, in float32. A vector `x_scale` runs along rows."""
    along_rows = x_scale[:, None] if x_scale.ndim == 1 else x_scale
    return np.asarray(np.float32(alpha) * along_rows.astype(np.float32) * w_scale.astype(np.float32))


def plan_epilogue(scale: np.ndarray, bias: np.ndarray | None, output: Coding | None) -> Epilogue:
    """Gives codes in `output`, or else float32. An integer `bias` is in units of `scale`; a float one is real."""
    if not (_is_per_column(scale) and (scale >= 0).all() and (bias is None or _is_per_column(bias))):
        return Epilogue(None, Accumulator(np.int64), partial(_scale_sums, scale, bias, output))
    scale, bias = scale.ravel(), None if bias is None else bias.ravel()
    if bias is not None and bias.dtype.kind == "f":
        return Epilogue(None, Dequantize(scale, float_bias=bias), output.quantize if output else np.asarray)
    if output is None:
        return Epilogue(bias, Dequantize(scale))
    clamp = output.low, output.high
    return Epilogue(
        bias, FloatScale(scale / output.scale, zero_point=output.zero_point, dtype=output.dtype, clamp=clamp)
    )


def _is_per_column(values: np.ndarray) -> bool:
    return all(size == 1 for size in values.shape[:-1])


def _scale_sums(scale: np.ndarray, bias: np.ndarray | None, output: Coding | None, sums: np.ndarray) -> np.ndarray:
    """The stages' arithmetic, for a scale or bias that they do not take: per row, per batch or negative."""
    scale = np.broadcast_to(scale, sums.shape)
    bias = np.broadcast_to(0 if bias is None else bias, sums.shape)
    if bias.dtype.kind == "f":
        real = sums.astype(np.float32) * scale + bias
        return output.quantize(real) if output else real
    biased = (sums + bias).astype(np.float32)
    return output.round(biased * (scale / output.scale)) if output else biased * scale
