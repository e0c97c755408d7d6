"""Functions of one code, by table, filled as LiteRT fills its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from lowp._graph import build
from lowp._graph.primitives import INT16, INT32, UINT8
from lowp._graph.tensor import Coding, Tensor, constant
from lowp._spec.checks import limits
from lowp.tflite._fixed_point import round_away

RealFunction: TypeAlias = Callable[[np.ndarray], np.ndarray]


def _every_code(dtype: np.dtype) -> np.ndarray:
    """All 256 codes, in the order of their bytes."""
    return np.arange(256, dtype=UINT8).view(dtype)


def tabulated(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """An elementwise `function(x)`, which for 8-bit codes is worked out now."""
    if x.dtype == INT16:
        return function(x)
    return build.gather(function(constant(_every_code(x.dtype), coding=x.coding)), x.cast(UINT8))


def _saturate(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.clip(np.nan_to_num(values, nan=-np.inf), *limits(dtype)).astype(dtype)


def look_up(function: RealFunction, x: Tensor, source: Coding, target: Coding) -> Tensor:
    """A function of float32 reals, applied to codes."""
    if x.dtype == INT16:
        return interpolate(knots(function, source, target, np.float32), x.cast(INT32)).cast(INT16)
    reals = source.scale * (_every_code(x.dtype).astype(np.float32) - np.float32(source.zero_point))
    steps = round_away(function(reals) * (np.float32(1) / target.scale))
    return build.gather(constant(_saturate(steps + target.zero_point, x.dtype)), x.cast(UINT8))


def knots(function: RealFunction, source: Coding, target: Coding, real: Any) -> np.ndarray:
    """513 int16 samples over the range of int16. Each is moved by half the error at the middle of its segment."""
    first, last = real(source.scale) * (real(limits(INT16)) - real(source.zero_point))
    lowest, highest = real(target.scale) * (real(limits(INT16)) - real(target.zero_point))
    step, gain = (last - first) / real(512), real(2**16) / (highest - lowest)
    positions = first + np.arange(513, dtype=real) * step
    exact = function(positions) * gain
    samples = round_away(exact[:-1])
    middles = round_away(function(positions[:-1] + step / real(2)) * gain)
    errors = round_away((exact[1:] + samples) / 2) - middles
    end = round_away(function(np.array([last])) * gain)
    return _saturate(np.append(samples - round_away(errors / 2), end), INT16)


def interpolate(samples: np.ndarray, x: Tensor) -> Tensor:
    """Between `knots`, from int32 to int32."""
    segment = (x >> 7) + 256
    bases, slopes = (constant(table, INT32) for table in (samples[:-1], np.diff(samples)))
    return build.gather(bases, segment) + ((build.gather(slopes, segment) * (x & 127) + 64) >> 7)
