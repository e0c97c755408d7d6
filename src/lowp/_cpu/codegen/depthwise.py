"""Depthwise convolution, with vectors across channels.

A task stages its patch of the image with the padding filled in, so the loop over taps has no edges.
Weights are int32 `w - w_zero_point`, as [vector of channels][tap][lane], and the bias holds the rest.
"""

from __future__ import annotations

from lowp._cpu.codegen.copy import Runs, copy_runs, scatter
from lowp._cpu.codegen.patches import inside, pad
from lowp._cpu.codegen.stage import StageCode, StageKind, column_vector
from lowp._cpu.ir import I8, I32, I64, PTR, Function, Module
from lowp._cpu.isa import Isa
from lowp._cpu.records import Job, Run, Worker

TILE_PIXELS = 8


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


def _line(module: Module, isa: Isa, kind: StageKind) -> Function:
    """One line of output pixels, into rows of results in scratch."""
    code = module.function("line", [PTR, PTR, PTR, I64, I64, I64])
    job, (patch, results, pixels, first_channel, channels) = Job(code.arguments[0]), code.arguments[1:]
    vector, pixel_step = I32 * isa.lanes, job.stride_across * job.staged_stride
    results_stride = job.staged_stride * kind.result_bytes
    with code.loop(0, pixels, TILE_PIXELS) as pixel, code.loop(0, channels, isa.lanes) as offset:
        channel = first_channel + offset
        corners = [patch + (pixel + index) * pixel_step + offset for index in range(TILE_PIXELS)]
        sums = [code.variable(column_vector(job, "bias", channel, vector)) for _ in corners]
        with code.loop(0, job.k) as tap:
            weights = (job.packed_b + 4 * (channel * job.k + tap * isa.lanes)).load(vector)
            tap_offset = (job.tap_offsets + 8 * tap).load(I64)
            for total, corner in zip(sums, corners, strict=True):
                total.set(isa.multiply_add_bytes(total, (corner + tap_offset).load(I8 * isa.lanes), weights))
        groups = [[total.get() for total in sums[first : first + 4]] for first in range(0, TILE_PIXELS, 4)]
        finished = StageCode(isa, job, kind, channel).apply(groups, [0] * 4, [job.row_scale] * len(groups))
        for first, values in zip(range(0, TILE_PIXELS, 4), finished, strict=True):
            for index in range(4):
                target = results + (pixel + first + index) * results_stride + offset * kind.result_bytes
                target.store(values[index * isa.lanes : (index + 1) * isa.lanes])
    return code


def depthwise(module: Module, isa: Isa, kind: StageKind) -> None:
    stage_patch, line_function = _stage_patch(module), _line(module, isa, kind)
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

    patch, results = worker.pointer + job.staged_at, worker.pointer + job.results_at
    corner = y * job.stride_down - job.pad_top, x * job.stride_across - job.pad_left
    patch_lines = (lines - 1) * job.stride_down + (job.window_height - 1) * job.dilation_down + 1
    patch_pixels = (pixels - 1) * job.stride_across + (job.window_width - 1) * job.dilation_across + 1
    image = run.a + index * job.image_stride
    code.call(stage_patch, None, job.pointer, patch, image, *corner, patch_lines, patch_pixels, channel, channels)

    out = run.out + index * job.out_image_stride + x * job.out_row_stride + channel * job.out_column_stride
    with code.loop(0, lines) as line:
        source = patch + line * job.stride_down * job.patch_line_stride
        code.call(line_function, None, job.pointer, source, results, pixels, channel, channels)
        finished = Runs(results, job.staged_stride * kind.result_bytes)
        scatter(job, out + (y + line) * job.out_line_stride, finished, pixels, channels, kind.element)
