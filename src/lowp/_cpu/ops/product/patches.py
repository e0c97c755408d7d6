"""A convolution's rows of A: each output pixel's window, gathered from the image."""

from __future__ import annotations

import numpy as np

from lowp._cpu.isa.base import Isa
from lowp._cpu.kernels.copy import Fill, Runs, define_fill
from lowp._cpu.llvm.ir import I32, I64, Module, Operand, Value
from lowp._cpu.llvm.records import Integer, Pointer, Record
from lowp._cpu.ops.epilogue import flip_shift
from lowp._cpu.ops.product.plan import Shape
from lowp._cpu.ops.product.readers import Reader, Reading, ReadRows, plane_flips
from lowp._cpu.ops.windows import Images, Slide, inside
from lowp._cpu.program import Array, Code, Constant, Number
from lowp._spec.window import Window

_CYCLES_PER_RUN = 3  # tuned on Zen 5
_NOTHING = Constant(np.zeros(1, np.int32))


class _WindowSource(Record):
    images: Images
    down: Slide
    across: Slide
    channels: Integer  # in one group
    taps_adjoin: Integer  # whether a window's row is evenly spaced values
    flip: Integer
    padding: Integer  # the value that padded pixels hold
    late_padding: Pointer  # an int32 that each call adds to `padding`
    padding_shift: Integer  # in bits, down to this plane's byte of the padding


class _PixelSpan:
    """Neighbouring output pixels of one line, and the part of their windows that falls in one slice of the depth."""

    def __init__(self, read: ReadRows, fill: Fill, pixel: Value, most: Value, target: Value) -> None:
        self._read = read
        self._fill = fill
        self._code = read.code
        self._target = target
        self._job = job = _WindowSource.at(read.source)
        line, x = pixel // job.across.outputs, pixel % job.across.outputs
        self.count = (job.across.outputs - x).min(most)
        self._image = line // job.down.outputs
        self._top, self._left = job.down.origin(line % job.down.outputs), job.across.origin(x)

    def _rows(self, pixel: Operand, k: Value) -> Runs:
        stride = self._read.target_stride
        return Runs(self._target + stride * pixel + (k - self._read.first_k), stride)

    def _pad(self, first: Operand, end: Value, k: Value, length: Value) -> None:
        value = self._job.padding + self._job.late_padding.load(I32).to(I64)
        byte = (value >> self._job.padding_shift & 0xFF) ^ self._job.flip
        self._fill.runs(self._rows(first, k), count=end - first, length=length, pattern=byte * 0x101)

    def _copy(self, first: Value, count: Operand, k: Value, length: Value, source: Value) -> None:
        images, flip = self._job.images, self._job.flip
        runs = Runs(source + self._read.offset, self._job.across.stride * images.pixel_stride)
        images.copy.runs(
            self._rows(first, k), runs, count=count, length=length, spacing=images.channel_stride, flip=flip
        )

    def gather(self) -> None:
        """Copies the windows one *run* at a time: a whole row of the window if its taps adjoin, or else one tap."""
        job = self._job
        code = self._code
        read = self._read
        across, end_k = job.across, read.first_k + read.depth
        taps = (job.taps_adjoin != 0).select(across.taps, 1)
        run_length, runs_per_row = taps * job.channels, across.taps // taps
        with code.loop(read.first_k // run_length, end_k.parts(run_length)) as run:
            k, skipped = (run * run_length).max(read.first_k), (read.first_k - run * run_length).max(0)
            length = ((run + 1) * run_length).min(end_k) - k
            y = self._top + run // runs_per_row * job.down.dilation
            x = self._left + run % runs_per_row * across.dilation
            count = ((y >= 0) & (y < job.down.length)).select(self.count, 0)
            # The pixels whose run touches the image, and among them those whose run lies wholly on it.
            seen, seen_end = inside(x + (taps - 1), across.stride, across.length + (taps - 1), count)
            whole, whole_end = inside(x, across.stride, across.length - (taps - 1), count)
            line = job.images.pixel(self._image, y, x) + skipped * job.images.channel_stride
            self._pad(0, whole, k, length)
            self._pad(whole_end, self.count, k, length)
            self._copy(whole, whole_end - whole, k, length, line + whole * across.stride * job.images.pixel_stride)
            for edge in (seen, whole.min(seen_end)), (whole_end.max(seen), seen_end):  # runs that hang over a side
                with code.loop(*edge) as pixel:
                    left = x + pixel * across.stride
                    first = (-left * job.channels - skipped).max(0)
                    end = ((across.length - left) * job.channels - skipped).min(length)
                    source = line + (left - x) * job.images.pixel_stride + first * job.images.channel_stride
                    self._copy(pixel, 1, k + first, end - first, source)


def patch_rows(module: Module, isa: Isa) -> None:
    fill, read = define_fill(module, isa), ReadRows.define(module)
    done = read.code.variable(0)
    with read.code.repeat() as stop_if:
        stop_if((done >= read.rows) | (read.depth == 0))
        span = _PixelSpan(read, fill, read.first_row + done, read.rows - done, read.target + done * read.target_stride)
        span.gather()
        done.set(done + span.count)


def gathering_cycles(shape: Shape, window: Window) -> int:
    """How much longer gathering windows takes than copying as many bytes from a matrix."""
    runs = window.size[0] * (1 if window.dilation[1] == 1 else window.size[1])
    return shape.matrices * shape.m * shape.planes * runs * _CYCLES_PER_RUN


def patch_reader(isa: Isa, x: Array, window: Window, channels: int, padding: int | Number | Array) -> Reader:
    pixel_stride, channel_stride = x.layout.strides[2], x.layout.column_stride
    planes = [
        _WindowSource(
            images=Images.of(isa, x, byte),
            down=Slide.of(window, 0, x.layout),
            across=Slide.of(window, 1, x.layout),
            channels=channels,
            taps_adjoin=(pixel_stride == channels * channel_stride) & (window.dilation[1] == 1),
            flip=flip,
            padding=0 if isinstance(padding, Array) else padding,
            late_padding=padding.start if isinstance(padding, Array) else _NOTHING,
            padding_shift=8 * byte,
        )
        for byte, flip in enumerate(plane_flips(isa, x.layout.dtype))
    ]
    return lambda rows: Reading(Code(patch_rows, isa), planes, flip_shift(x.layout.dtype, isa.a_is_unsigned))
