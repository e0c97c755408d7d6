"""Depthwise convolution, with vectors across channels and one, two or four taps to each multiply.

A task walks down its block, copying each line of the image once into a ring that stays in the level 1 cache. The
padding is filled in, so no loop has edges. A line there has its pixels sorted by their place within the stride:

    | phase 0: pixel 0, pixel s, pixel 2s ... | phase 1: pixel 1, pixel s + 1 ... |

A tap's values for a line of outputs are then one run of bytes. So if the channels would fill vectors badly, a few
neighbouring pixels count as one *bundle* with all of their channels.

Weights are `w - w_zero_point`, as [vector of bytes][group of taps][four vectors of sums]; start values hold the rest.
They and the stage's parameters are in `lane_order`, so that only the results need sorting.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lowp._cpu.isa.base import Isa, quads
from lowp._cpu.kernels.copy import Matrix, Runs
from lowp._cpu.llvm.ir import I8, I16, I32, I64, PTR, Module, Value
from lowp._cpu.llvm.records import WORD, Integer, Pointer, Record, Signature
from lowp._cpu.ops.columnwise import Columnwise, ColumnwiseCode
from lowp._cpu.ops.lines import LineCopier
from lowp._cpu.ops.stage import VECTORS_AT_ONCE, StageKind
from lowp._cpu.ops.windows import Slide
from lowp._cpu.program import Task, Worker


def tile_bundles(isa: Isa) -> int:
    """How many bundles a tile holds. Each takes four vectors of sums."""
    return 4 if isa.lanes == 16 else 2


def element_bytes(group: int) -> int:
    """The size of a value in the ring. With one tap to a multiply it is int16, which suits any zero point."""
    return 2 if group == 1 else 1


def lane_order(isa: Isa, group: int) -> list[int]:
    return list(range(isa.vector_bytes)) if group == 1 else isa.quad_order()


class Split(Record):
    """One axis of the result, in blocks."""

    count: Integer
    extent: Integer


class Ring(Record):
    """The latest lines of the image, as many as one window spans. Its strides count elements."""

    data: Pointer
    line_stride: Integer
    phases: Integer
    phase_stride: Integer
    pixel_stride: Integer
    extra_pixels: Integer  # in a phase, beyond one for each output
    bundle_stride: Integer
    taps: Pointer  # for each column of taps, two int64: its phase, and its pixel within that


class DepthwiseJob(Record):
    source: LineCopier
    down: Slide
    across: Slide
    n: Integer
    channels: Split
    pixels: Split
    lines: Split
    steps: Integer  # multiplies in a window
    weights: Pointer
    epilogue: Columnwise
    ring: Ring
    taps: Pointer  # to each tap's run of values
    results: Pointer
    out: Matrix  # a line's pixels by their channels
    out_image_stride: Integer
    out_line_stride: Integer


class DepthwiseTask(Task):
    job: DepthwiseJob


class MultiplyLine(Signature):
    """One line of results, into scratch, from each tap's run of `size` values."""

    job: DepthwiseJob
    worker: Worker
    size: Integer
    channel: Integer
    channels: Integer


def _multiply(isa: Isa, sums: Sequence[Value], runs: Sequence[Value], weights: Value) -> list[Value]:
    """Adds one group of taps to four vectors of sums."""
    if len(runs) == 1:
        half, parts = I16 * isa.lanes, range(0, 2 * isa.vector_bytes, 2 * isa.lanes)
        products = ((runs[0] + at).load(half).to(I32) * (weights + at).load(half).to(I32) for at in parts)
        return [total + product for total, product in zip(sums, products, strict=True)]
    values = [run.load(I8 * isa.vector_bytes) for run in runs]
    factors = [(weights + part * isa.vector_bytes).load(I8 * isa.vector_bytes, constant=True) for part in range(4)]
    if len(runs) == 2:
        return isa.multiply_tap_pair(sums, values, factors)
    return list(map(isa.dot_quads, sums, quads(values), factors))


def _define_multiply_line(module: Module, isa: Isa, kind: StageKind, group: int, wide: bool) -> MultiplyLine:
    line = MultiplyLine.define(module, "multiply_line")
    code = line.code
    job = line.job
    ring = job.ring
    width = isa.vector_bytes
    order, step_bytes = lane_order(isa, group), 2 if group == 1 else 4
    natural_order = sorted(range(width), key=order.__getitem__)
    epilogue = ColumnwiseCode(isa, kind, wide, job.epilogue, VECTORS_AT_ONCE, order)
    bundled = ring.bundle_stride - ring.pixel_stride + line.channels
    vectors = bundled.parts(width)
    with code.loop(0, vectors) as done:
        first = (vectors - 1 - done) * width  # last first, since it may spill junk into the next bundle
        channel = line.channel + first
        filters = job.weights + step_bytes * channel * job.steps
        with code.loop(first, line.size, tile_bundles(isa) * ring.bundle_stride) as position:
            places = [position + index * ring.bundle_stride for index in range(tile_bundles(isa))]
            tile = [[code.variable(vector) for vector in epilogue.first_sums(channel)] for _ in places]
            with code.loop(0, job.steps) as step:
                taps = [(job.taps + WORD * (group * step + tap)).load(PTR) for tap in range(group)]
                for sums, place in zip(tile, places, strict=True):
                    runs = [tap + place * element_bytes(group) for tap in taps]
                    updated = _multiply(isa, sums, runs, filters + step * (step_bytes * width))
                    for total, value in zip(sums, updated, strict=True):
                        total.set(value)
            rows = [[total.get() for total in sums] for sums in tile]
            counts = [(bundled - first).min(line.size - place).max(0) for place in places]
            for row, place in zip(epilogue.results(rows, channel, counts), places, strict=True):
                (job.results + place * kind.result_bytes).store(row.shuffle(natural_order))
    epilogue.report(line.worker)
    return line


class _AxisPart(NamedTuple):
    """A task's part of one axis of the result."""

    start: Value
    length: Value


def _find_block(index: Value, *axes: tuple[Split, Value]) -> tuple[Value, list[_AxisPart]]:
    """A task's image, and its span of each axis. An axis is its split and its length, and the first varies fastest."""
    spans = []
    for split, length in axes:
        start = index % split.count * split.extent
        spans.append(_AxisPart(start, (length - start).min(split.extent)))
        index //= split.count
    return index, spans


def depthwise(module: Module, isa: Isa, kind: StageKind, group: int, wide: bool) -> None:
    """Each multiply takes `group` taps. The weights are int8 if that is four, and otherwise int16."""
    multiply_line = _define_multiply_line(module, isa, kind, group, wide)
    task = DepthwiseTask.define(module)
    code, job = task.code, task.job
    ring = job.ring
    down, across = job.down, job.across
    image, (channels, pixels, lines) = _find_block(
        task.index, (job.channels, job.n), (job.pixels, across.outputs), (job.lines, down.outputs)
    )
    out_image = job.out.data + image * job.out_image_stride
    out = out_image + pixels.start * job.out.row_stride + channels.start * job.out.column_stride
    ring_height = (down.taps - 1) * down.dilation + 1
    first_uncopied = code.variable(0)

    def ring_line(number: Value) -> Value:
        """The address in the ring of this line of the padded image."""
        return ring.data + element_bytes(group) * (number % ring_height * ring.line_stride)

    def fill_ring(top: Value) -> None:
        """Copies in the lines that a window starting at `top` needs, but for those that are there already."""
        with code.loop(first_uncopied.max(top), top + ring_height) as number, code.loop(0, ring.phases) as phase:
            job.source.copy(
                lines=job.source.lines,
                target=ring_line(number) + element_bytes(group) * phase * ring.phase_stride,
                target_stride=ring.pixel_stride,
                image=image,
                y=number - down.padding,
                x=across.origin(pixels.start) + phase,
                x_stride=across.stride,
                pixels=pixels.length + ring.extra_pixels,
                channel=channels.start,
                channels=channels.length,
            )
        first_uncopied.set(top + ring_height)

    def point_taps(top: Value) -> None:
        """Writes the address of each tap's run of values into `job.taps`, for a window starting at `top`."""
        with code.loop(0, down.taps) as row:
            start = ring_line(top + row * down.dilation)
            with code.loop(0, across.taps) as column:
                phase, pixel = ((ring.taps + WORD * (2 * column + field)).load(I64) for field in range(2))
                offset = phase * ring.phase_stride + pixel * ring.pixel_stride
                entry = job.taps + WORD * (row * across.taps + column)
                entry.store(start + element_bytes(group) * offset)

    # The last group may have spare taps. Their weights are zero, so any readable address will do.
    with code.loop(down.taps * across.taps, group * job.steps) as spare_tap:
        (job.taps + WORD * spare_tap).store(ring.data)
    with code.loop(lines.start, lines.start + lines.length) as line:
        top = line * down.stride
        fill_ring(top)
        point_taps(top)
        run_length = pixels.length * ring.pixel_stride
        multiply_line(job=job, worker=task.worker, size=run_length, channel=channels.start, channels=channels.length)
        results = Runs(job.results, ring.pixel_stride * kind.result_bytes)
        job.out.scatter(out + line * job.out_line_stride, results, pixels.length, channels.length, kind.result_bytes)
