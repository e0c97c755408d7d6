"""The sum or maximum of each window of NHWC images. A lane is a channel, so each meets its taps in order."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import numpy as np

from lowp._cpu.isa.base import Isa
from lowp._cpu.llvm.ir import Module, Type, Value
from lowp._cpu.llvm.records import Integer, Pointer, Record
from lowp._cpu.ops.blocks import Axis, Cut, Grid, Position, split
from lowp._cpu.ops.pace import Pace, is_long
from lowp._cpu.ops.windows import Slide
from lowp._cpu.program import Array, Code, Dispatch, Machine, Task
from lowp._cpu.sizes import CACHE_LINE, parts
from lowp._spec.symbols import certainly, equal, is_one, smaller
from lowp._spec.window import Window

# Guesses.
_VECTORS_AT_ONCE = 4  # enough to hide an add's latency
_CYCLES_PER_PIXEL = 10


class Pooling(NamedTuple):
    kind: str
    source: str  # a dtype's name
    result: str


class PoolAxis(Axis):
    x: Integer
    out: Integer


class _PoolImages(Record):
    data: Pointer
    line_stride: Integer
    pixel_stride: Integer
    channel_stride: Integer

    @classmethod
    def of(cls, images: Array) -> _PoolImages:
        _, line, pixel, _ = images.layout.strides
        channel = images.layout.column_stride
        return cls(data=images.start, line_stride=line, pixel_stride=pixel, channel_stride=channel)


class PoolJob(Record):
    grid: Grid  # a row is an output pixel, and a column is a channel
    x: _PoolImages
    out: _PoolImages
    down: Slide
    across: Slide
    channels_are_contiguous: Integer


class PoolTask(Task):
    job: PoolJob


class _Taps(NamedTuple):
    """The taps of one window that are inside the image, along one axis."""

    offset: Value  # of the first, in bytes
    number: Value
    step: Value

    @classmethod
    def of(cls, slide: Slide, output: Value, stride: Value) -> _Taps:
        code, origin = output.code, slide.origin(output)
        first, end = code.variable(0), code.variable(slide.taps)
        # Finding the taps inside takes divisions, so it is done only for a window that hangs over an edge.
        with code.when((origin < 0) | (origin + (slide.taps - 1) * slide.dilation >= slide.length)):
            for variable, value in zip((first, end), slide.taps_inside(output), strict=True):
                variable.set(value)
        return cls((origin + first * slide.dilation) * stride, end - first, slide.dilation * stride)


def _element(name: str) -> Type:
    return Type("f" if name == "float32" else "i", 8 * np.dtype(name).itemsize)


def _start(pooling: Pooling) -> float:
    if pooling.kind == "sum":
        return 0
    return -math.inf if pooling.result == "float32" else np.iinfo(pooling.result).min


def _combine(pooling: Pooling, result: Value, tap: Value) -> Value:
    if pooling.kind == "sum":
        return tap.to(result.type * 0, signed=pooling.source != "uint8") + result
    return result.intrinsic("umax", tap) if pooling.result == "uint8" else result.max(tap)


def _pool_vectors(
    pooling: Pooling, x: Value, out: Value, down: _Taps, across: _Taps, pace: Pace, lanes: int, vectors: int
) -> None:
    code = x.code
    source = _element(pooling.source) * lanes
    vector = _element(pooling.result) * lanes
    results = [code.variable(_start(pooling), vector) for _ in range(vectors)]
    line = code.variable(x)
    with code.loop(0, down.number):
        tap = code.variable(line.get())
        with code.loop(0, across.number):
            for index, result in enumerate(results):
                result.set(_combine(pooling, result.get(), (tap + index * source.size).load(source)))
            tap.set(tap + across.step)
            pace.step()
        line.set(line + down.step)
    for index, result in enumerate(results):
        (out + index * vector.size).store(result.get())


def _pool_block(pooling: Pooling, job: PoolJob, at: Position, pace: Pace, lanes: int, vectors: int) -> None:
    """A last ragged vector overlaps the one before."""
    code = at.row.code
    width = job.across.outputs
    end = at.row + at.rows
    images = job.x.data + at.offsets["x"] + at.column * job.x.channel_stride
    results = job.out.data + at.offsets["out"] + at.column * job.out.channel_stride
    zero, grouped = code.value(0), at.columns & -(vectors * lanes)
    passes = [(zero, grouped, vectors), (grouped, at.columns, 1)] if vectors > 1 else [(zero, at.columns, 1)]
    with code.loop(at.row // width, end.parts(width)) as line:
        down = _Taps.of(job.down, line, job.x.line_stride)
        with code.loop((at.row - line * width).max(0), (end - line * width).min(width)) as pixel:
            across = _Taps.of(job.across, pixel, job.x.pixel_stride)
            x = images + down.offset + across.offset
            out = results + line * job.out.line_stride + pixel * job.out.pixel_stride
            for start, stop, count in passes:
                with code.loop(start, stop, count * lanes) as next_channel:
                    channel = next_channel.min(at.columns - lanes)
                    places = x + channel * job.x.channel_stride, out + channel * job.out.channel_stride
                    _pool_vectors(pooling, *places, down, across, pace, lanes, count)


def pool(module: Module, isa: Isa, pooling: Pooling, has_whole_vectors: bool, polls: bool) -> None:
    """With `has_whole_vectors` it leaves out the loops for narrower ones, which take most of the time to compile."""
    task = PoolTask.define(module)
    code, job = task.code, task.job
    at, pace = Position(job.grid, PoolAxis, task.index), Pace(task, polls)
    widest, neighbours = isa.vector_bytes // _element(pooling.result).size, job.channels_are_contiguous != 0
    for lanes in (widest >> halvings for halvings in range(1 if has_whole_vectors else widest.bit_length())):
        with code.when(neighbours.select(at.columns, 1) >= lanes):
            _pool_block(pooling, job, at, pace, lanes, _VECTORS_AT_ONCE if lanes == widest else 1)
            code.leave()


def lower(
    isa: Isa, machine: Machine, kind: Literal["sum", "max"], window: Window, x: Array, out: Array
) -> list[Dispatch]:
    """Any strides will do, but only channels that are contiguous in both arrays share vectors.

    A sum of integers may have a wider `out`, and is then the sum of `x` cast to that.
    """
    if not out.layout.nbytes:
        return []
    source, result = x.layout.dtype, out.layout.dtype
    images, height, width, channels = out.layout.shape
    is_contiguous = equal(x.layout.column_stride, source.itemsize) and equal(out.layout.column_stride, result.itemsize)
    vectors = parts(channels * result.itemsize, isa.vector_bytes) if is_contiguous else channels
    pixels, taps = height * width, math.prod(map(smaller, window.size, x.layout.shape[1:3]))
    cycles = images * pixels * (vectors * taps + _CYCLES_PER_PIXEL)
    blocks = split(cycles, machine.threads, images, Cut(pixels), Cut(channels, unit=CACHE_LINE))
    batch = [] if is_one(images) else [{"length": images, "x": x.layout.strides[0], "out": out.layout.strides[0]}]
    job = PoolJob(
        grid=blocks.grid(PoolAxis, batch),
        x=_PoolImages.of(x),
        out=_PoolImages.of(out),
        down=Slide.of(window, 0, x.layout),
        across=Slide.of(window, 1, x.layout),
        channels_are_contiguous=is_contiguous,
    )
    has_whole_vectors = is_contiguous and certainly(channels * result.itemsize % isa.vector_bytes == 0)
    polls = is_long(smaller(vectors, CACHE_LINE) * taps)
    code = Code(pool, isa, (Pooling(kind, source.name, result.name), has_whole_vectors, polls))
    return [Dispatch(code, PoolTask, job, blocks.tasks, blocks.threads, cycles)]
