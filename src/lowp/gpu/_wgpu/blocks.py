"""Cuts a product into blocks that each fit one dispatch. Pure arithmetic: nothing here touches a device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from lowp.gpu._device import UNIT
from lowp.gpu._tiles import Tile
from lowp.gpu._views import BATCH, K, M, N, StridedView, ceil_div, round_up

# Mesa silently ends a shader's loops after 65,535 iterations in all, and the kernels take under one per unit of
# depth. It also keeps 8-bit sums in 32 bits: a zero point of 2**15 times this depth is 2**29.
MAX_BLOCK_DEPTH = 2**14
TOTAL_BYTES = 8  # room for one running total of a split depth: 64-bit for 8-bit operands


class Limits(NamedTuple):
    buffer_bytes: int
    binding_bytes: int
    binding_alignment: int
    workgroups: int  # along each axis of a dispatch


def _axis_to_halve(
    box: Sequence[int], steps: Sequence[int], bindings: Sequence[Sequence[StridedView]], room: int, max_work: int
) -> int | None:
    for views in bindings:
        if sum(view.span(steps) * view.itemsize for view in views) > room:
            reaches = [[reach * view.itemsize for reach in view.reaches(steps)] for view in views]
            return max((BATCH, M, K, N), key=lambda axis: sum(reach[axis] for reach in reaches))
    outputs = steps[BATCH] * steps[M] * steps[N]
    if outputs * steps[K] > max_work or (steps[K] < box[K] and outputs * TOTAL_BYTES > room):
        return max((BATCH, M, N), key=lambda axis: steps[axis])
    return None


def choose_steps(
    box: tuple[int, ...], bindings: Sequence[Sequence[StridedView]], tile: Tile, limits: Limits, max_work: int
) -> tuple[int, ...]:
    """The extent of a block that fits the dispatch limit, `max_work` multiplies, and each binding's views."""
    most = (limits.workgroups, limits.workgroups * tile.rows, MAX_BLOCK_DEPTH, limits.workgroups * tile.columns)
    steps = [1] * (len(box) - 4) + [max(min(size, limit), 1) for size, limit in zip(box[BATCH:], most, strict=True)]
    room = limits.binding_bytes - limits.binding_alignment - UNIT  # a binding is widened at both ends
    while (axis := _axis_to_halve(box, steps, bindings, room, max_work)) is not None:
        # Whole quads while there is a choice: 16 elements of an 8-bit row, or else 4.
        multiple = next(size for size in (16, 4, 1) if size < steps[axis] or size == 1)
        steps[axis] = round_up(ceil_div(steps[axis], 2), multiple)
    return tuple(steps)


def count_dispatches(box: tuple[int, ...], steps: tuple[int, ...]) -> int:
    counts = [ceil_div(size, step) for size, step in zip(box, steps, strict=True)]
    counts[K] = counts[K] + 1 if counts[K] > 1 else 1  # one more finishes a split depth
    return math.prod(counts)
