"""Faults that strike after the sum: in the output stage, and in the order of the results."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice, permutations

import numpy as np

from lowp._diagnosis.suspect import Suspect
from lowp._spec.checks import INT16, INT32, limits
from lowp._spec.stages import Dequantize, FixedPoint, FloatScale, IntegerScale, Stage, _least_shift

LAYOUT_WORDING = "the axes are in the order {}"
_MOST_ORDERS = 120  # all those of five axes
_OFFSETS_TRIED = 4


def by_row(stage: Stage, shape: tuple[int, ...]) -> Stage:
    """The same stage, for results of `shape` that are flattened to (rows, columns)."""
    if not isinstance(stage, Dequantize) or not np.ndim(stage.row_scale):
        return stage
    scales = stage.row_scale[..., 0] if stage.row_scale.ndim > 1 else stage.row_scale
    return replace(stage, row_scale=np.broadcast_to(scales, shape[:-1]).flatten())


def in_fixed_point(stage: FloatScale) -> FixedPoint:
    return FixedPoint.from_scale(stage.scale, zero_point=stage.zero_point, dtype=stage.dtype, clamp=stage.clamp)


def short_multipliers(stage: Stage, scale: np.ndarray | None) -> Iterator[Suspect]:
    if isinstance(stage, FloatScale):
        stage = in_fixed_point(stage if scale is None else replace(stage, scale=scale, rounding="away"))
    if not isinstance(stage, FixedPoint | IntegerScale):
        return
    for cut in range(1, int(np.max(stage.multiplier)).bit_length()):
        short = replace(stage, multiplier=stage.multiplier >> cut << cut)
        if short != stage:
            value = f"{cut} bits (leaving {31 - cut} and a sign)" if isinstance(stage, FixedPoint) else f"{cut} bits"
            yield Suspect("short_multiplier", "the multiplier loses its low {}", value, stage=short)


def _shifts(stage: FixedPoint | IntegerScale | FloatScale, scale: np.ndarray | None) -> Iterator[Suspect]:
    own = np.asarray((in_fixed_point(stage) if isinstance(stage, FloatScale) else stage).right_shift)
    least = 0 if isinstance(stage, IntegerScale) else _least_shift(stage.rounding)

    def shifted(wording: str, value: int, shift: np.ndarray) -> Suspect:
        change = (own - shift).astype(np.int32)
        real = None if scale is None else np.ldexp(scale, change)
        if isinstance(stage, FloatScale):
            scales = np.ldexp(stage.scale, change).clip(max=np.finfo(np.float32).max)
            return Suspect("shift", wording, value, stage=replace(stage, scale=scales), scale=real)
        return Suspect("shift", wording, value, stage=replace(stage, right_shift=shift), scale=real)

    is_shared = own.min() == own.max()
    wording = f"right_shift is {{}}, not {own.min()}" if is_shared else "right_shift is {} in every channel"
    for value in range(least, 32):
        yield shifted(wording, value, np.full_like(own, value))
    for step in () if is_shared else range(1, 32):
        yield shifted("right_shift is too large by {}", step, (own + step).clip(least, 31))
        yield shifted("right_shift is too small by {}", step, (own - step).clip(least, 31))


def _zero_points(
    stage: FixedPoint | FloatScale, scale: np.ndarray | None, found: np.ndarray, expected: np.ndarray
) -> Iterator[Suspect]:
    """A wrong zero point moves all results alike, but for those that are clamped."""
    own, (low, high), (least, most) = stage.zero_point, stage._code_limits, limits(stage.dtype)
    is_free = (low < expected) & (expected < high) & (least < found) & (found < most) & (found != low) & (found != high)
    offsets, counts = np.unique(found[is_free].astype(np.int64) - expected[is_free], return_counts=True)
    commonest = offsets[np.argsort(-counts)[:_OFFSETS_TRIED]].tolist()
    bounds = INT32 if stage.dtype == np.int32 else INT16
    for value in sorted({0, -own, own - 128, own + 128, *(own + offset for offset in commonest)} - {own}):
        if bounds[0] <= value <= bounds[1]:
            # An activation's clamp may have been worked out from the wrong zero point too.
            moved_low = low + value - own if low > least or low == own else low
            moved_high = high + value - own if high < most else high
            for clamp in dict.fromkeys([(low, high), (min(moved_low, moved_high), moved_high)]):
                other = replace(stage, zero_point=value, clamp=clamp)
                yield Suspect("output_zero_point", "the output's zero point is {}", value, stage=other, scale=scale)


def suspects(stage: Stage, scale: np.ndarray | None, found: np.ndarray, expected: np.ndarray) -> Iterator[Suspect]:
    """`found` and `expected` are some results of the device and of the layer."""
    if isinstance(stage, FixedPoint | IntegerScale | FloatScale):
        yield from _shifts(stage, scale)
    if isinstance(stage, FixedPoint | FloatScale):
        yield from _zero_points(stage, scale, found, expected)


def other_orders(found: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Each other order in which the axes may have been stored, with a view that puts them back."""
    long_axes = [axis for axis, size in enumerate(found.shape) if size > 1]
    for moved in islice(permutations(long_axes), 1, _MOST_ORDERS):
        order = np.arange(found.ndim)
        order[long_axes] = moved
        stored = found.reshape([found.shape[axis] for axis in order])
        yield f"{tuple(order.tolist())}, with the shape {stored.shape}", stored.transpose(np.argsort(order))


def _rows_of(results: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return results[np.unravel_index(rows, results.shape[:-1])]


def layouts(found: np.ndarray) -> Iterator[Suspect]:
    for order, restored in other_orders(found):
        yield Suspect("layout", LAYOUT_WORDING, order, results=partial(_rows_of, restored))
