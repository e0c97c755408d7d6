"""A product as a box with the axes (*batch, m, k, n), of which each array is a strided view. Pure arithmetic."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

BATCH, M, K, N = range(-4, 0)  # the last four axes of a box. Any before them are more of the batch.


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


class StridedView(NamedTuple):
    itemsize: int
    strides: tuple[int, ...]  # in items, along each axis of the box
    grain: tuple[int, int] = (1, 1)  # how much depth, and how many columns, one item covers

    def _offsets(self, position: Sequence[int]) -> list[int]:
        grains = (1,) * (len(self.strides) - 2) + self.grain
        return [at // grain * stride for at, grain, stride in zip(position, grains, self.strides, strict=True)]

    def start(self, corner: Sequence[int]) -> int:
        return sum(self._offsets(corner))

    def reaches(self, extent: Sequence[int]) -> list[int]:
        """How many items apart a block's first and last lie, along each axis."""
        return self._offsets([max(size - 1, 0) for size in extent])

    def span(self, extent: Sequence[int]) -> int:
        return 1 + sum(self.reaches(extent))


class BoxBlock(NamedTuple):
    corner: tuple[int, ...]
    extent: tuple[int, ...]

    def depth_slices(self, step: int) -> Iterator[BoxBlock]:
        for start in range(0, self.extent[K], step):
            depth = min(step, self.extent[K] - start)
            yield BoxBlock((*self.corner[:K], start, self.corner[N]), (*self.extent[:K], depth, self.extent[N]))


def dense_view(itemsize: int, shape: tuple[int, ...], batch_axes: int, *, constant_along: int) -> StridedView:
    """A C-ordered stack of matrices, broadcast over the box. It lacks the axis `constant_along`: M, K or N."""
    padded = (1,) * (batch_axes + 2 - len(shape)) + shape
    strides = [math.prod(padded[axis + 1 :]) if size > 1 and all(shape) else 0 for axis, size in enumerate(padded)]
    strides.insert(batch_axes + 3 + constant_along, 0)
    return StridedView(itemsize, tuple(strides))


def merge_axes(
    box: tuple[int, ...], views: Mapping[str, StridedView]
) -> tuple[tuple[int, ...], dict[str, StridedView]]:
    """The same product with few batch axes, the longest last. Where B is shared, the batch becomes more rows."""
    axes = [(size, [view.strides[axis] for view in views.values()]) for axis, size in enumerate(box)]
    merged = [axes[M]]
    for axis in reversed(range(len(box) - 3)):
        size, strides = axes[axis]
        inner_size, inner_strides = merged[-1]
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


def result_blocks(box: tuple[int, ...], steps: tuple[int, ...]) -> Iterator[BoxBlock]:
    """Blocks that cover the result once. Each has the whole depth."""
    pieces = [
        [(start, min(step, size - start)) for start in range(0, size, step)]
        for size, step in zip(box, steps, strict=True)
    ]
    pieces[K] = [(0, box[K])]
    for chosen in itertools.product(*pieces):
        yield BoxBlock(*zip(*chosen, strict=True))
