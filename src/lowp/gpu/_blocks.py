"""Cuts a product into blocks that each fit one dispatch. Pure arithmetic: nothing here touches a device.

A product is a box with the axes (*batch, m, k, n), and each array is a strided view of that box.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from lowp.gpu._device import UNIT, Limits, round_up
from lowp.gpu._tiles import Tile

BATCH, M, K, N = -4, -3, -2, -1

# Mesa silently ends a shader's loops after 65,535 iterations in all, and the kernels take about one per unit of
# depth. It also keeps 8-bit sums in 32 bits: a zero point of 2**15 times this depth is 2**29.
MAX_BLOCK_DEPTH = 2**14
TOTAL_BYTES = 8  # room for one running total of a split depth: 64-bit for 8-bit operands


class View(NamedTuple):
    itemsize: int
    strides: tuple[int, ...]  # in items, along each axis of the box
    grain: int = 1  # how many steps along an axis one item covers

    def start(self, corner: Sequence[int]) -> int:
        return sum(at // self.grain * stride for at, stride in zip(corner, self.strides, strict=True))

    def reaches(self, extent: Sequence[int]) -> list[int]:
        """How many items apart a block's first and last lie, along each axis."""
        return [max(size - 1, 0) // self.grain * stride for size, stride in zip(extent, self.strides, strict=True)]

    def span(self, extent: Sequence[int]) -> int:
        return 1 + sum(self.reaches(extent))


class Block(NamedTuple):
    corner: tuple[int, ...]
    extent: tuple[int, ...]

    def depth_slices(self, step: int) -> Iterator[Block]:
        for start in range(0, self.extent[K], step):
            depth = min(step, self.extent[K] - start)
            yield Block((*self.corner[:K], start, self.corner[N]), (*self.extent[:K], depth, self.extent[N]))


def dense_view(itemsize: int, shape: tuple[int, ...], batch_axes: int, *, constant_along: int) -> View:
    """A C-ordered stack of matrices, broadcast over the box. It lacks the axis `constant_along`: M, K or N."""
    padded = (1,) * (batch_axes + 2 - len(shape)) + shape
    strides = [math.prod(padded[axis + 1 :]) if size > 1 and all(shape) else 0 for axis, size in enumerate(padded)]
    strides.insert(batch_axes + 3 + constant_along, 0)
    return View(itemsize, tuple(strides))


def merge_axes(box: tuple[int, ...], views: Mapping[str, View]) -> tuple[tuple[int, ...], dict[str, View]]:
    """The same product with few batch axes, the longest last. Where B is shared, the batch becomes more rows."""
    axes = [(size, [view.strides[axis] for view in views.values()]) for axis, size in enumerate(box)]
    merged = [axes[M]]
    for axis in reversed(range(len(box) - 3)):
        (size, strides), (inner_size, inner_strides) = axes[axis], merged[-1]
        # An axis of size 1 can give up its place, except that the rows of a tile must share one B.
        if inner_size == 1 and (len(merged) > 1 or views["b"].strides[axis] == 0):
            merged[-1] = size, strides
        elif size == 1 or strides == [stride * inner_size for stride in inner_strides]:
            merged[-1] = size * inner_size, inner_strides
        else:
            merged.append((size, strides))
    rows, *batch = merged
    axes = [*(sorted(batch) or [(1, [0] * len(views))]), rows, axes[K], axes[N]]
    return tuple(size for size, _ in axes), {
        name: view._replace(strides=tuple(strides[i] for _, strides in axes))
        for i, (name, view) in enumerate(views.items())
    }


def _axis_to_halve(
    box: Sequence[int], steps: Sequence[int], bindings: Sequence[Sequence[View]], room: int, max_work: int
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
    box: tuple[int, ...], bindings: Sequence[Sequence[View]], tile: Tile, limits: Limits, max_work: int
) -> tuple[int, ...]:
    """The extent of a block that fits the dispatch limit, `max_work` multiplies, and each binding's views."""
    most = (limits.workgroups, limits.workgroups * tile.rows, MAX_BLOCK_DEPTH, limits.workgroups * tile.columns)
    steps = [1] * (len(box) - 4) + [max(min(size, limit), 1) for size, limit in zip(box[BATCH:], most, strict=True)]
    room = limits.binding_bytes - limits.binding_alignment - UNIT  # a binding is widened at both ends
    while (axis := _axis_to_halve(box, steps, bindings, room, max_work)) is not None:
        half = -(-steps[axis] // 2)
        steps[axis] = round_up(half, 4) if steps[axis] > 4 else half  # whole quads while there is a choice
    return tuple(steps)


def result_blocks(box: tuple[int, ...], steps: tuple[int, ...]) -> Iterator[Block]:
    """Blocks that cover the result once. Each has the whole depth."""
    pieces = [
        [(start, min(step, size - start)) for start in range(0, size, step)]
        for size, step in zip(box, steps, strict=True)
    ]
    pieces[K] = [(0, box[K])]
    for chosen in itertools.product(*pieces):
        yield Block(*zip(*chosen, strict=True))


def count_dispatches(box: tuple[int, ...], steps: tuple[int, ...]) -> int:
    counts = [-(-size // step) for size, step in zip(box, steps, strict=True)]
    counts[K] = counts[K] + 1 if counts[K] > 1 else 1  # one more finishes a split depth
    return math.prod(counts)
