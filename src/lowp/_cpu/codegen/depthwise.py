"""Depthwise convolution, with vectors across channels and two neighbouring taps to each multiply.

A task stages its patch of the image with the padding filled in, so no loop has edges. For one vector of channels at
a time, it then widens the patch into pairs of int16, each a pixel and the one a tap to its right:

    | line 0: phase 0: slot 0, slot 1 ... | phase 1 ... | line 1 ...

Neighbouring slots are a stride apart, so neighbouring outputs read neighbouring vectors. Phase p starts at a
window's pair p. Weights are `w - w_zero_point`, as [vector of channels][pair of taps], and the bias holds the rest.
"""

from __future__ import annotations

from lowp._cpu.codegen.copy import Runs, copy_runs, scatter
from lowp._cpu.codegen.patches import inside, pad
from lowp._cpu.codegen.stage import StageCode, StageKind, column_vector
from lowp._cpu.ir import I8, I16, I32, I64, PTR, Function, Module
from lowp._cpu.isa import Isa
from lowp._cpu.records import Job, Run, Worker

TILE_PIXELS = 8
SLOTS_AT_ONCE = 2


def _stage_patch(module: Module) -> Function:
    """Copies `lines` x `pixels` from (top, left), for output channels from `channel` on."""
    code = module.function("stage_patch", [PTR, PTR, PTR, I64, I64, I64, I64, I64, I64])
    job, (patch, image, top, left, lines, pixels, channel, channels) = Job(code.arguments[0]), code.arguments[1:]
    stride = job.staged_stride
    with code.loop(0, lines) as line:
        y, target = top + line, patch + line * job.patch_line_stride
        first, end = inside(left, 1, job.width, ((y >= 0) & (y < job.height)).select(pixels, 0))
        pad(job, Runs(target, stride), first, channels)
        pad(job, Runs(target + end * stride, stride), pixels - end, channels)
        source, target = image + y * job.line_stride + (left + first) * job.pixel_stride, target + first * stride
        once, repeated = code.either(job.channel_multiplier == 1)
        with once:
            runs = Runs(source + channel * job.a_depth_stride, job.pixel_stride)
            copy_runs(job, Runs(target, stride), runs, end - first, channels, job.a_depth_stride, job.a_flip)
        with repeated, code.loop(0, channels) as index:
            runs = Runs(source + (channel + index) // job.channel_multiplier * job.a_depth_stride, job.pixel_stride)
            copy_runs(job, Runs(target + index, stride), runs, end - first, 1, 1, job.a_flip)
    return code


def _pair_up(module: Module, isa: Isa) -> Function:
    code = module.function("pair_up", [PTR, PTR, PTR, I64, I64])
    job, (pairs, patch, lines, slots) = Job(code.arguments[0]), code.arguments[1:]
    tap_step, slot_step = (step * job.staged_stride for step in (job.dilation_across, job.stride_across))
    with code.loop(0, lines) as line, code.loop(0, job.phases) as phase:
        left = patch + line * job.patch_line_stride + 2 * phase * tap_step
        right, target = left + tap_step, pairs + (line * job.phases + phase) * job.phase_stride
        with code.loop(0, slots, SLOTS_AT_ONCE) as first:
            for slot in (first + index for index in range(SLOTS_AT_ONCE)):
                pixels = ((pixel + slot * slot_step).load(I8 * isa.lanes) for pixel in (left, right))
                (target + slot * isa.vector_bytes).store(isa.pair_up(*pixels))
    return code


def _multiply(module: Module, isa: Isa, kind: StageKind) -> Function:
    """One vector of channels of the block, into results in scratch."""
    code = module.function("multiply", [PTR, PTR, PTR, I64, I64, I64])
    job, (pairs, results, lines, pixels, channel) = Job(code.arguments[0]), code.arguments[1:]
    vector, results_stride = I16 * (2 * isa.lanes), job.staged_stride * kind.result_bytes
    bias, stage = column_vector(job, "bias", channel, I32 * isa.lanes), StageCode(isa, job, kind, channel)
    filters, offsets, count = job.packed_b + 4 * channel * job.k, job.tap_offsets, job.k
    line_step, results_line_stride = job.stride_down * job.phases * job.phase_stride, job.block_rows * results_stride
    with code.loop(0, lines) as line, code.loop(0, pixels, TILE_PIXELS) as pixel:
        corner = pairs + line * line_step + pixel * isa.vector_bytes
        sums = [code.variable(bias) for _ in range(TILE_PIXELS)]
        with code.loop(0, count) as pair:
            weights = (filters + pair * isa.vector_bytes).load(vector)
            first = (corner + (offsets + 8 * pair).load(I64)).opaque()
            for index, total in enumerate(sums):
                total.set(isa.multiply_add_pairs(total, (first + index * isa.vector_bytes).load(vector), weights))
        groups = [[total.get() for total in sums[first : first + 4]] for first in range(0, TILE_PIXELS, 4)]
        target = results + line * results_line_stride + pixel * results_stride
        for values in stage.apply(groups, [0] * 4, [job.row_scale] * len(groups)):
            for index in range(4):
                target.store(values[index * isa.lanes : (index + 1) * isa.lanes])
                target += results_stride
    return code


def depthwise(module: Module, isa: Isa, kind: StageKind) -> None:
    stage_patch, pair_up, multiply = _stage_patch(module), _pair_up(module, isa), _multiply(module, isa, kind)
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

    patch, pairs, results = (worker.pointer + start for start in (job.staged_at, job.arranged_at, job.results_at))
    corner = y * job.stride_down - job.pad_top, x * job.stride_across - job.pad_left
    patch_lines = (lines - 1) * job.stride_down + (job.window_height - 1) * job.dilation_down + 1
    patch_pixels = (pixels - 1) * job.stride_across + (job.window_width - 1) * job.dilation_across + 1
    image = run.a + index * job.image_stride
    code.call(stage_patch, None, job.pointer, patch, image, *corner, patch_lines, patch_pixels, channel, channels)

    with code.loop(0, channels, isa.lanes) as offset:
        code.call(pair_up, None, job.pointer, pairs, patch + offset, patch_lines, pixels + job.extra_slots)
        target = results + offset * kind.result_bytes
        code.call(multiply, None, job.pointer, pairs, target, lines, pixels, channel + offset)

    out = run.out + index * job.out_image_stride + x * job.out_row_stride + channel * job.out_column_stride
    results_stride = job.staged_stride * kind.result_bytes
    with code.loop(0, lines) as line:
        finished = Runs(results + line * job.block_rows * results_stride, results_stride)
        scatter(job, out + (y + line) * job.out_line_stride, finished, pixels, channels, kind.element)
