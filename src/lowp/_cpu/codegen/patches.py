"""A convolution's rows of A: each output pixel's window, gathered from the image while packing."""

from __future__ import annotations

from lowp._cpu.codegen.copy import Runs, copy_runs
from lowp._cpu.codegen.pack import READ_ROWS
from lowp._cpu.ir import Function, Module, Operand, Value
from lowp._cpu.isa import Isa
from lowp._cpu.records import Job


def inside(origin: Value, step: Operand, size: Value, count: Value) -> tuple[Value, Value]:
    """The range of i in [0, count) for which `origin + i * step` lies in [0, size)."""
    first = (((-origin).max(0) + step - 1) // step).min(count)
    return first, (((size - origin).max(0) + step - 1) // step).clip(first, count)


def pad(job: Job, target: Runs, count: Operand, length: Operand) -> None:
    with job.pointer.code.when(job.pointer.code.value(count) > 0):
        copy_runs(job, target, Runs(job.padding, 0), count, length, 1, job.a_flip)


class _Span:
    """Neighbouring output pixels of one line: `top` and `left` place the first one's window in the image."""

    def __init__(self, job: Job, image: Value, top: Value, left: Value, count: Value, target: Value) -> None:
        self.job, self.image, self.top, self.left, self.count, self.target = job, image, top, left, count, target
        self.code: Function = image.code

    def _pixels(self, y: Value, x: Value) -> Runs:
        job = self.job
        return Runs(self.image + y * job.line_stride + x * job.pixel_stride, job.stride_across * job.pixel_stride)

    def _rows(self, pixel: Operand, offset: Operand) -> Runs:
        return Runs(self.target + pixel * self.job.staged_stride + offset, self.job.staged_stride)

    def gather_taps(self, k: Value, depth: Value) -> None:
        """Any window, one tap at a time, keeping what falls in this slice of the depth."""
        job, code = self.job, self.code
        with code.loop(k // job.channels, (k + depth + job.channels - 1) // job.channels) as tap:
            start = (tap * job.channels).max(k)
            length = ((tap + 1) * job.channels).min(k + depth) - start
            y = self.top + tap // job.window_width * job.dilation_down
            x = self.left + tap % job.window_width * job.dilation_across
            on_image = (y >= 0) & (y < job.height)
            first, end = inside(x, job.stride_across, job.width, on_image.select(self.count, 0))
            pixels = self._pixels(y, x + first * job.stride_across)
            source = Runs(pixels.start + (start - tap * job.channels) * job.a_depth_stride, pixels.stride)
            pad(job, self._rows(0, start - k), first, length)
            copy_runs(job, self._rows(first, start - k), source, end - first, length, job.a_depth_stride, job.a_flip)
            pad(job, self._rows(end, start - k), self.count - end, length)

    def gather_window_rows(self) -> None:
        """A window whose rows are each one run of bytes in the image."""
        job, code = self.job, self.code
        run = job.window_width * job.channels
        first_line, end_line = inside(self.top, job.dilation_down, job.height, job.window_height)
        first, end = inside(self.left, job.stride_across, job.width - job.window_width + 1, self.count)
        with code.loop(0, job.window_height) as line:
            on_image, off_image = code.either((line >= first_line) & (line < end_line))
            with on_image:
                source = self._pixels(self.top + line * job.dilation_down, self.left + first * job.stride_across)
                copy_runs(job, self._rows(first, line * run), source, end - first, run, 1, job.a_flip)
            with off_image:
                pad(job, self._rows(first, line * run), end - first, run)
        with code.loop(0, self.count - (end - first)) as edge:  # windows that hang over the left or right
            pixel = (edge < first).select(edge, edge + end - first)
            x = self.left + pixel * job.stride_across
            first_tap, end_tap = inside(x, 1, job.width, job.window_width)
            pad(job, self._rows(pixel, 0), 1, job.k)
            corner = self._pixels(self.top + first_line * job.dilation_down, x + first_tap).start
            target = Runs(self._rows(pixel, first_line * run + first_tap * job.channels).start, run)
            extent = end_line - first_line, (end_tap - first_tap) * job.channels
            copy_runs(job, target, Runs(corner, job.dilation_down * job.line_stride), *extent, 1, job.a_flip)


def patch_reader(module: Module, isa: Isa) -> None:
    code = module.function("read_rows", READ_ROWS)
    job, (worker, images, first_row, rows, k, depth) = Job(code.arguments[0]), code.arguments[1:]
    done = code.variable(0)
    with code.repeat() as stop_if:
        stop_if((done >= rows) | (depth == 0))
        line, x = (first_row + done) // job.out_width, (first_row + done) % job.out_width
        count = (job.out_width - x).min(rows - done)
        image = images + line // job.out_height * job.image_stride
        top, left = line % job.out_height * job.stride_down - job.pad_top, x * job.stride_across - job.pad_left
        span = _Span(job, image, top, left, count, worker + job.staged_at + done * job.staged_stride)
        by_rows, by_taps = code.either(job.window_rows_are_runs != 0)
        with by_rows:
            span.gather_window_rows()
        with by_taps:
            span.gather_taps(k, depth)
        done.set(done + count)
