"""Depthwise convolution, with vectors across channels and two or four taps to each multiply.

A task walks down its block, staging each line of the image once into a ring that stays in the level 1 cache. The
padding is filled in, so no loop has edges. A staged line has its pixels sorted by their place within the stride:

    | phase 0: pixel 0, pixel s, pixel 2s ... | phase 1: pixel 1, pixel s + 1 ... |

A tap's values for a line of outputs are then one run of bytes. So if the channels would fill vectors badly, a few
neighbouring pixels count as one *bundle* with all of their channels.

Weights are `w - w_zero_point`, as [vector of bytes][group of taps][four vectors of sums]; the bias holds the rest.
They and the stage's parameters are in `quad_order`, so that only the results need sorting.
"""

from __future__ import annotations

from lowp._cpu.codegen.copy import Runs, copy_runs, scatter
from lowp._cpu.codegen.patches import inside, pad
from lowp._cpu.codegen.stage import StageCode, StageKind, column_vector
from lowp._cpu.ir import I8, I32, I64, PTR, Function, Module
from lowp._cpu.isa import Isa
from lowp._cpu.isa.base import quads
from lowp._cpu.records import Job, Run, Worker


def _stage_line(module: Module) -> Function:
    """Copies line `y` from pixel `left` on, for output channels from `channel` on."""
    code = module.function("stage_line", [PTR, PTR, PTR, I64, I64, I64, I64, I64])
    job, (line, image, y, left, pixels, channel, channels) = Job(code.arguments[0]), code.arguments[1:]
    stride, step = job.staged_stride, job.stride_across
    with code.loop(0, job.phases) as phase:
        x, target = left + phase, line + phase * job.phase_stride
        first, end = inside(x, step, job.width, ((y >= 0) & (y < job.height)).select(pixels, 0))
        pad(job, Runs(target, stride), first, channels)
        pad(job, Runs(target + end * stride, stride), pixels - end, channels)
        source, target = image + y * job.line_stride + (x + first * step) * job.pixel_stride, target + first * stride
        once, repeated = code.either(job.channel_multiplier == 1)
        with once:
            runs = Runs(source + channel * job.a_depth_stride, step * job.pixel_stride)
            copy_runs(job, Runs(target, stride), runs, end - first, channels, job.a_depth_stride, job.a_flip)
        with repeated, code.loop(0, channels) as index:
            origin = source + (channel + index) // job.channel_multiplier * job.a_depth_stride
            runs = Runs(origin, step * job.pixel_stride)
            copy_runs(job, Runs(target + index, stride), runs, end - first, 1, 1, job.a_flip)
    return code


def _multiply(module: Module, isa: Isa, kind: StageKind, group: int) -> Function:
    """One line of results, into scratch. `taps` points at each tap's run of `size` bytes."""
    code = module.function("multiply", [PTR, PTR, PTR, I64, I64, I64])
    job, (taps, results, size, first_channel, channels) = Job(code.arguments[0]), code.arguments[1:]
    width, bundle, count = isa.vector_bytes, job.bundle_bytes, job.k
    offsets, natural = range(0, width, isa.lanes), isa.natural_order()
    vectors = (channels + (width - 1)) // width
    with code.loop(0, vectors) as done:
        start = (vectors - 1 - done) * width  # last first, since it may spill junk into the next bundle
        channel = first_channel + start
        stage, filters = StageCode(isa, job, kind, channel), job.packed_b + 4 * channel * count
        with code.loop(start, size, isa.tile_bundles * bundle) as position:
            places = [position + index * bundle for index in range(isa.tile_bundles)]
            bias = [column_vector(job, "bias", channel, I32 * isa.lanes, offset) for offset in offsets]
            tile = [[code.variable(vector) for vector in bias] for _ in places]
            with code.loop(0, count) as index:
                weights = [(filters + (4 * index + part) * width).load(I8 * width) for part in range(4)]
                runs = [(taps + 8 * (group * index + tap)).load(PTR) for tap in range(group)]
                for sums, place in zip(tile, places, strict=True):
                    values = [(run + place).load(I8 * width) for run in runs]
                    if group == 4:
                        updated = list(map(isa.dot_quads, sums, quads(values), weights))
                    else:
                        updated = isa.multiply_tap_pair(sums, values, weights)
                    for total, value in zip(sums, updated, strict=True):
                        total.set(value)
            rows = [[total.get() for total in sums] for sums in tile]
            for row, place in zip(stage.apply(rows, offsets, [job.row_scale] * len(rows)), places, strict=True):
                (results + place * kind.result_bytes).store(row.shuffle(natural))
    return code


def depthwise(module: Module, isa: Isa, kind: StageKind, group: int) -> None:
    """`group` taps go to each multiply: four with int8 weights, or two with int16."""
    stage_line, multiply = _stage_line(module), _multiply(module, isa, kind, group)
    code = module.function("task", [PTR, PTR, I64])
    job, worker, index = Job(code.arguments[0]), Worker(code.arguments[1]), code.arguments[2]
    starts, extents = [], []
    for blocks, size, total in (
        (job.column_blocks, job.block_columns, job.n),
        (job.row_blocks, job.block_rows, job.out_width),
        (job.line_blocks, job.block_lines, job.out_height),
    ):
        starts.append(index % blocks * size)
        extents.append((total - starts[-1]).min(size))
        index //= blocks
    (channel, x, y), (channels, pixels, lines), run = starts, extents, Run(worker.run)

    ring, taps, results = (worker.pointer + start for start in (job.staged_at, job.taps_at, job.results_at))
    image, left = run.a + index * job.image_stride, x * job.stride_across - job.pad_left
    out = run.out + index * job.out_image_stride + x * job.out_row_stride + channel * job.out_column_stride
    ring_lines, staged = (job.window_height - 1) * job.dilation_down + 1, code.variable(0)
    with code.loop(job.window_height * job.window_width, group * job.k) as tap:
        (taps + 8 * tap).store(ring)  # its weights are zero
    with code.loop(y, y + lines) as line:
        top = line * job.stride_down
        with code.loop(staged.max(top), top + ring_lines) as source:
            target = ring + source % ring_lines * job.ring_stride
            extent = pixels + job.extra_pixels, channel, channels
            code.call(stage_line, None, job.pointer, target, image, source - job.pad_top, left, *extent)
        staged.set(top + ring_lines)
        with code.loop(0, job.window_height) as down:
            start = ring + (top + down * job.dilation_down) % ring_lines * job.ring_stride
            with code.loop(0, job.window_width) as across:
                (taps + 8 * (down * job.window_width + across)).store(start + (job.tap_offsets + 8 * across).load(I64))
        bundled = job.bundle_bytes - job.staged_stride + channels
        code.call(multiply, None, job.pointer, taps, results, pixels * job.staged_stride, channel, bundled)
        finished = Runs(results, job.staged_stride * kind.result_bytes)
        scatter(job, out + line * job.out_line_stride, finished, pixels, channels, kind.element)
