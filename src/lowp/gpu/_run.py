"""Carries out a schedule: binds each block's part of every array, and dispatches the shaders."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lowp.gpu._array import DeviceArray
from lowp.gpu._blocks import BATCH, TOTAL_BYTES, Block, K, M, N, View, dense_view, result_blocks
from lowp.gpu._device import UNIT, Binding, Buffer, round_up
from lowp.gpu._plan import Schedule
from lowp.gpu._shaders import Shader, finish_shader, product_shader


class BoundViews(NamedTuple):
    """A binding, and the WGSL `View`s that find a block's elements in it."""

    binding: Binding
    views: bytes


def _pack_view(view: View, start: int, block: Block) -> bytes:
    # A stride that the block never takes may not fit 32 bits.
    reaches = view.reaches(block.extent)
    strides = [view.strides[axis] if reaches[axis] else 0 for axis in (BATCH, M, K, N)]
    return struct.pack("=5I12x", *strides, start)


def _window(buffer: Buffer, view: View, block: Block) -> BoundViews:
    first = view.start(block.corner) * view.itemsize
    offset = first - first % buffer.device.limits.binding_alignment
    end = round_up(first + view.span(block.extent) * view.itemsize, UNIT)
    return BoundViews(Binding(buffer, offset, end - offset), _pack_view(view, (first - offset) // view.itemsize, block))


def _upload_table(schedule: Schedule, block: Block) -> BoundViews:
    """The WGSL `Table` for a block: the overflow flag, then the block's part of each small array."""
    parts, views, start = [np.zeros(1, np.int32)], b"", 0
    for name, values in schedule.arithmetic.table.items():
        view = schedule.views[name]
        parts.append(values.reshape(-1)[view.start(block.corner) :][: view.span(block.extent)])
        views += _pack_view(view, start, block)
        start += len(parts[-1])
    return BoundViews(schedule.device.upload(np.concatenate(parts)).whole(), views)


def _new_totals(schedule: Schedule, block: Block) -> BoundViews:
    shape = (block.extent[BATCH], block.extent[M], block.extent[N])
    view = dense_view(TOTAL_BYTES, shape, len(block.extent) - 3, constant_along=K)
    return BoundViews(schedule.device.zeros(math.prod(shape) * TOTAL_BYTES).whole(), _pack_view(view, 0, block))


def _dispatch(schedule: Schedule, shader: Shader, block: Block, windows: Sequence[BoundViews]) -> None:
    batch, rows, depth, columns = block.extent[BATCH:]
    uniform = struct.pack("=4I", batch, rows, depth, columns)
    uniform += b"".join(window.views for window in windows) + schedule.arithmetic.scalars
    uniform += bytes(-len(uniform) % 16)
    grid = -(-columns // schedule.tile.columns), -(-rows // schedule.tile.rows), batch
    schedule.device.dispatch(shader, uniform, [window.binding for window in windows], grid)


def run(schedule: Schedule, a: Buffer, b: Buffer, c: Buffer | None) -> DeviceArray:
    """Starts the product. It waits for the device only where a sum might overflow."""
    device, shape, arithmetic, tile, panels, box, steps, views = schedule
    out = device.zeros(math.prod(shape) * arithmetic.result_dtype.itemsize)
    split_depth = steps[K] < box[K]
    aligned = all(size % 4 == 0 for size in (box[K], steps[K], *([] if panels else [box[N], steps[N]])))
    product = product_shader(tile, arithmetic.files, panels=panels, aligned=aligned, partial=split_depth)

    def operands(block: Block) -> list[BoundViews]:
        return [_window(a, views["a"], block), _window(b, views["b"], block)]

    for block in result_blocks(box, steps):
        result = _window(out, views["out"], block)
        # Every slot needs a buffer, so a stands in for a c that is never read.
        last = _upload_table(schedule, block) if arithmetic.table else _window(c or a, views["c"], block)
        if split_depth:
            totals = _new_totals(schedule, block)
            for part in block.depth_slices(steps[K]):
                _dispatch(schedule, product, part, [*operands(part), totals, last])
            _dispatch(schedule, finish_shader(tile, arithmetic.files), block, [totals, totals, result, last])
        else:
            _dispatch(schedule, product, block, [*operands(block), result, last])
        if arithmetic.overflow_message and device.download(last.binding.buffer, np.dtype(np.uint32), 1)[0]:
            raise OverflowError(arithmetic.overflow_message)
    return DeviceArray(out, shape, arithmetic.result_dtype)
