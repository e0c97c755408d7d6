"""A stage's results under each rounding. Unlike the stages themselves, these take sums of any size."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from lowp._spec.checks import INT32
from lowp._spec.stages import (
    CodeStage,
    FixedPoint,
    FloatScale,
    IntegerScale,
    Stage,
    _least_shift,
    _shift_rounding_away,
    _shift_rounding_up,
)

ROUNDINGS = ("double", "double_up", "single", "q15", "even", "away", "floor", "toward_zero")
Form = Callable[[np.ndarray], np.ndarray]  # from sums whose last axis is the columns


def _half_away(reals: np.ndarray) -> np.ndarray:
    fraction, whole = np.modf(reals)
    return whole + np.trunc(2 * fraction)


_OF_REALS: dict[str, Form] = {"even": np.rint, "away": _half_away, "floor": np.floor, "toward_zero": np.trunc}


def _in_floats(rounding: str, scale: np.ndarray, sums: np.ndarray) -> np.ndarray:
    return _OF_REALS[rounding](sums.astype(scale.dtype) * scale).astype(np.float64)


def _shifted(rounding: str, sums: np.ndarray, multiplier: Any, shift: Any) -> np.ndarray:
    match rounding:
        case "single":
            return _shift_rounding_up(sums * multiplier, 31 + shift)
        case "q15":
            return _shift_rounding_up(sums * np.minimum((multiplier + 2**15) >> 16, 2**15 - 1), 15 + shift)
        case "floor":
            return sums * multiplier >> 31 + shift
        case "toward_zero":
            return np.sign(sums) * (np.abs(sums) * multiplier >> 31 + shift)
    x = sums << np.maximum(-shift, 0)
    x = np.where(shift < 0, x.clip(*INT32), x)
    second = _shift_rounding_away if rounding == "double" else _shift_rounding_up
    return second(_shift_rounding_up(x * multiplier, 31), np.maximum(shift, 0))


def _in_integers(rounding: str, fixed: FixedPoint, sums: np.ndarray) -> np.ndarray:
    terms = [np.asarray(term, np.int64) for term in (fixed.multiplier, fixed.right_shift)]
    narrow = sums.clip(*INT32)
    result = _shifted(rounding, narrow, *terms)
    if (is_wide := narrow != sums).any():  # their products need Python's integers
        wide_terms = (np.broadcast_to(term, sums.shape)[is_wide] for term in terms)
        result[is_wide] = _shifted(rounding, sums[is_wide].astype(object), *wide_terms).clip(-(2**62), 2**62)
    return result


def held_scale(stage: Stage) -> np.ndarray | None:
    """Exactly what the stage multiplies by, or None if it does not round to codes."""
    if isinstance(stage, FloatScale):
        return np.asarray(stage.scale, np.float64)
    if isinstance(stage, FixedPoint | IntegerScale):
        bits = stage.right_shift + (31 if isinstance(stage, FixedPoint) else 0)
        return np.asarray(np.ldexp(np.asarray(stage.multiplier, np.float64), -bits))
    return None


def own_rounding(stage: CodeStage) -> str:
    return "away" if stage.rounding == "nearest" else stage.rounding


def _scalings(rounding: str, stage: CodeStage, reals: list[np.ndarray]) -> list[Form]:
    """One for each precision of the scale, the stage's own first."""
    scales = {scale.tobytes(): scale for real in reals for scale in (real, real.astype(np.float32).astype(float))}
    found: list[Form] = []
    if rounding not in ("even", "away"):
        options = {"rounding": "q15"} if rounding == "q15" else {}
        fixed = [FixedPoint.from_scale(scale, **options) for scale in scales.values()]
        if isinstance(stage, FixedPoint) and np.min(stage.right_shift) >= _least_shift(rounding):
            fixed.insert(0, FixedPoint(stage.multiplier, stage.right_shift))
        found += [partial(_in_integers, rounding, one) for one in dict.fromkeys(fixed)]
    if rounding in _OF_REALS:
        nearest = reals[-1].astype(np.float32)
        floats = [*scales.values(), nearest]
        if rounding == "even":  # its runtimes derive the scale in float32, which can end a step from the nearest
            is_rounded = nearest != reals[-1]
            floats += [np.where(is_rounded, np.nextafter(nearest, np.float32(end)), nearest) for end in (0, np.inf)]
        found += [partial(_in_floats, rounding, scale) for scale in floats]
    return found


def _to_codes(stage: CodeStage, scaling: Form, sums: np.ndarray) -> np.ndarray:
    scaled = scaling(sums + getattr(stage, "offset", 0)) + getattr(stage, "zero_point", 0)
    return scaled.clip(*stage._code_limits).astype(np.int64)


def forms(rounding: str, stage: CodeStage, scale: np.ndarray | None) -> list[Form]:
    """Each gives the codes of `stage` if it had this rounding. `scale` is the real one, if that is known."""
    reals = [real for real in (held_scale(stage), scale) if real is not None]
    return [partial(_to_codes, stage, scaling) for scaling in _scalings(rounding, stage, reals)]
