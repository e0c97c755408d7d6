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

from lowp._cpu.isa.base import Isa, quads
from lowp._cpu.kernels.copy import Fill, Matrix, Runs, define_fill
from lowp._cpu.llvm.ir import BOOL, F64, I8, I16, I32, I64, PTR, Module, Value, concatenate
from lowp._cpu.llvm.records import WORD, Integer, Pointer, Record, Signature
from lowp._cpu.ops import parcels
from lowp._cpu.ops.parcels import Vector
from lowp._cpu.ops.stage import StageCode, StageKind, StageParcel
from lowp._cpu.ops.windows import Images, Slide, inside
from lowp._cpu.program import Task, Worker, report_overflow


def tile_bundles(isa: Isa) -> int:
    """Each takes four vectors of sums."""
    return 4 if isa.lanes == 16 else 2


def element_bytes(group: int) -> int:
    """Of the ring. With one tap to a multiply it holds int16, so any value and any zero point."""
    return 2 if group == 1 else 1


def lane_order(isa: Isa, group: int) -> list[int]:
    return list(range(isa.vector_bytes)) if group == 1 else isa.quad_order()


class Starts(Record):
    """A parcel of the bias less the zero point's share: int32, or for wide sums int64 or float64."""

    values: Vector


def adds_as_float(kind: StageKind) -> bool:
    """Wide sums are under 2**53, and not every CPU converts int64 to floats in vectors."""
    return kind.arithmetic in ("float32_scale", "float64_scale", "dequantize")


class Split(Record):
    """One axis of the result, in blocks."""

    count: Integer
    extent: Integer


class Ring(Record):
    """Its strides count elements."""

    data: Pointer
    line_stride: Integer
    phases: Integer
    phase_stride: Integer
    pixel_stride: Integer
    extra_pixels: Integer  # in a phase, beyond one for each output
    bundle_stride: Integer
    tap_offsets: Pointer  # of each column of taps, within a line
    bytes_to_widen: Pointer  # one phase of them, if the image is 8-bit and the ring is not


class Depthwise(Record):
    images: Images
    image_element_bytes: Integer
    flip: Integer
    shift: Integer  # what flipping adds to a value
    padding: Integer  # a 16-bit pattern
    down: Slide
    across: Slide
    n: Integer
    channel_multiplier: Integer
    channels: Split
    pixels: Split
    lines: Split
    steps: Integer  # multiplies in a window
    weights: Pointer
    starts: Pointer
    stage: Pointer
    ring: Ring
    taps: Pointer  # to each tap's run of values
    results: Pointer
    out: Matrix  # a line's pixels by their channels
    out_image_stride: Integer
    out_line_stride: Integer


class DepthwiseTask(Task):
    job: Depthwise


class CopyLine(Signature):
    """Copies line `y` from pixel `left` on, for output channels from `channel` on."""

    job: Depthwise
    target: Pointer
    image: Integer
    y: Integer
    left: Integer
    pixels: Integer
    channel: Integer
    channels: Integer


class MultiplyLine(Signature):
    """One line of results, into scratch, from each tap's run of `size` values."""

    job: Depthwise
    worker: Worker
    size: Integer
    channel: Integer
    channels: Integer


def _copy_bytes(copy: CopyLine, target: Value, source: Runs, count: Value) -> None:
    code, job, images, stride = copy.code, copy.job, copy.job.images, copy.job.ring.pixel_stride
    once, repeated = code.either(job.channel_multiplier == 1)
    with once:
        runs, spacing = Runs(source.start + copy.channel * images.channel_stride, source.stride), images.channel_stride
        images.copy.runs(Runs(target, stride), runs, count=count, length=copy.channels, spacing=spacing, flip=job.flip)
    with repeated, code.loop(0, copy.channels) as index:
        origin = source.start + (copy.channel + index) // job.channel_multiplier * images.channel_stride
        images.copy.runs(
            Runs(target + index, stride), Runs(origin, source.stride), count=count, length=1, flip=job.flip
        )


def _copy_as_int16(copy: CopyLine, isa: Isa, target: Value, source: Runs, count: Value) -> None:
    """It may write a vector past the end."""
    code, job, images, stride = copy.code, copy.job, copy.job.images, copy.job.ring.pixel_stride
    from_bytes, from_int16 = code.either(job.image_element_bytes == 1)
    with from_bytes:
        _copy_bytes(copy, job.ring.bytes_to_widen, source, count)
        with code.loop(0, count * stride, isa.vector_bytes // 2) as offset:
            values = (job.ring.bytes_to_widen + offset).load(I8 * (isa.vector_bytes // 2))
            (target + I16.size * offset).store(values.to(I16, signed=False) - job.shift.to(I16))
    with from_int16:
        contiguous, scattered = code.either((job.channel_multiplier == 1) & (images.channel_stride == I16.size))
        with contiguous:
            runs = Runs(source.start + copy.channel * I16.size, source.stride)
            images.copy.runs(Runs(target, I16.size * stride), runs, count=count, length=I16.size * copy.channels)
        with scattered, code.loop(0, copy.channels) as index:
            origin = source.start + (copy.channel + index) // job.channel_multiplier * images.channel_stride
            with code.loop(0, count) as pixel:
                (target + I16.size * (pixel * stride + index)).store((origin + pixel * source.stride).load(I16))


def _define_copy_line(module: Module, isa: Isa, fill: Fill, size: int) -> CopyLine:
    copy = CopyLine.define(module, "copy_line")
    code, job, across = copy.code, copy.job, copy.job.across
    stride, on_image = size * job.ring.pixel_stride, (copy.y >= 0) & (copy.y < job.down.length)
    with code.loop(0, job.ring.phases) as phase:
        x, target = copy.left + phase, copy.target + size * phase * job.ring.phase_stride
        first, end = inside(x, across.stride, across.length, on_image.select(copy.pixels, 0))
        corner = job.images.pixel(copy.image, copy.y, x + first * across.stride)
        source = Runs(corner, across.stride * job.images.pixel_stride)
        if size == 1:
            _copy_bytes(copy, target + first * stride, source, end - first)
        else:
            _copy_as_int16(copy, isa, target + first * stride, source, end - first)
        for start, count in (target, first), (target + end * stride, copy.pixels - end):
            fill.runs(Runs(start, stride), count=count, length=size * copy.channels, pattern=job.padding)
    return copy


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
    code, job, ring, width = line.code, line.job, line.job.ring, isa.vector_bytes
    lanes, order, step_bytes = range(0, width, isa.lanes), lane_order(isa, group), 2 if group == 1 else 4
    natural_order = sorted(range(width), key=order.__getitem__)
    starts, start_type = Starts.at(job.starts), (I32 if not wide else F64 if adds_as_float(kind) else I64) * isa.lanes
    bundled = ring.bundle_stride - ring.pixel_stride + line.channels
    vectors, overflowed = bundled.parts(width), code.variable(0, BOOL * width)
    with code.loop(0, vectors) as done:
        first = (vectors - 1 - done) * width  # last first, since it may spill junk into the next bundle
        channel = line.channel + first
        stage, filters = StageCode(isa, kind, job.stage, channel), job.weights + step_bytes * channel * job.steps

        def start_values() -> list[Value]:
            return [parcels.load(starts, starts.values, channel, start_type, lane) for lane in lanes]

        with code.loop(first, line.size, tile_bundles(isa) * ring.bundle_stride) as position:
            places = [position + index * ring.bundle_stride for index in range(tile_bundles(isa))]
            initial = [code.value(0, I32 * isa.lanes)] * len(lanes) if wide else start_values()
            tile = [[code.variable(vector) for vector in initial] for _ in places]
            with code.loop(0, job.steps) as step:
                taps = [(job.taps + WORD * (group * step + tap)).load(PTR) for tap in range(group)]
                for sums, place in zip(tile, places, strict=True):
                    runs = [tap + place * element_bytes(group) for tap in taps]
                    updated = _multiply(isa, sums, runs, filters + step * (step_bytes * width))
                    for total, value in zip(sums, updated, strict=True):
                        total.set(value)
            rows = [[total.get() for total in sums] for sums in tile]
            if wide:
                rows = [[x.to(start_type * 0) + y for x, y in zip(sums, start_values(), strict=True)] for sums in rows]
            if wide and not adds_as_float(kind):
                for totals, place in zip(rows, places, strict=True):
                    wanted = code.constant(I32, order) < (bundled - first).min(line.size - place).to(I32)
                    overflowed.set(overflowed | concatenate([stage.refuses(vector) for vector in totals]) & wanted)
            row_scales = [job.stage + StageParcel.offset("row_scale")] * len(rows)
            for row, place in zip(stage.apply(rows, lanes, row_scales), places, strict=True):
                (job.results + place * kind.result_bytes).store(row.shuffle(natural_order))
    with code.when(overflowed.reduce("or")):
        report_overflow(line.worker)
    return line


def depthwise(module: Module, isa: Isa, kind: StageKind, group: int, wide: bool) -> None:
    """`group` taps go to each multiply: four with int8 weights, or else with int16. `wide` adds the starts last."""
    size = element_bytes(group)
    copy_line = _define_copy_line(module, isa, define_fill(module, isa), size)
    multiply_line, task = _define_multiply_line(module, isa, kind, group, wide), DepthwiseTask.define(module)
    code, job, ring, down, across = task.code, task.job, task.job.ring, task.job.down, task.job.across
    image, starts, extents = task.index, [], []
    for split, total in (job.channels, job.n), (job.pixels, across.outputs), (job.lines, down.outputs):
        starts.append(image % split.count * split.extent)
        extents.append((total - starts[-1]).min(split.extent))
        image //= split.count
    (channel, x, y), (channels, pixels, lines) = starts, extents
    block = {"job": job, "channel": channel, "channels": channels}

    out = job.out.data + image * job.out_image_stride + x * job.out.row_stride + channel * job.out.column_stride
    ring_lines, copied = (down.taps - 1) * down.dilation + 1, code.variable(0)

    def ring_line(number: Value) -> Value:
        return ring.data + size * (number % ring_lines * ring.line_stride)

    with code.loop(down.taps * across.taps, group * job.steps) as tap:
        (job.taps + WORD * tap).store(ring.data)  # its weights are zero
    with code.loop(y, y + lines) as line:
        top = line * down.stride
        with code.loop(copied.max(top), top + ring_lines) as source:
            corner = {"image": image, "y": source - down.padding, "left": across.origin(x)}
            copy_line(**block, **corner, target=ring_line(source), pixels=pixels + ring.extra_pixels)
        copied.set(top + ring_lines)
        with code.loop(0, down.taps) as row:
            start = ring_line(top + row * down.dilation)
            with code.loop(0, across.taps) as column:
                offset = (ring.tap_offsets + WORD * column).load(I64)
                (job.taps + WORD * (row * across.taps + column)).store(start + size * offset)
        multiply_line(**block, worker=task.worker, size=pixels * ring.pixel_stride)
        finished = Runs(job.results, ring.pixel_stride * kind.result_bytes)
        job.out.scatter(out + line * job.out_line_stride, finished, pixels, channels, kind.result_bytes)
