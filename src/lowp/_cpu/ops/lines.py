"""Copying part of an image's line into scratch with its padding filled in, so that no later loop has edges."""

from __future__ import annotations

from lowp._cpu.isa.base import Isa
from lowp._cpu.kernels.copy import Runs, define_fill
from lowp._cpu.llvm.ir import I8, I16, Module, Value
from lowp._cpu.llvm.records import Integer, Pointer, Record, Signature
from lowp._cpu.ops.epilogue import SIGN_BIT
from lowp._cpu.ops.windows import Images, inside
from lowp._cpu.program import Array, Code, Scratch


class Lines(Record):
    images: Images
    height: Integer
    width: Integer
    image_element_bytes: Integer
    shift: Integer  # what flipping a byte adds to its value
    padding: Integer  # a 16-bit pattern
    channel_multiplier: Integer  # how many times each channel is repeated
    bytes_to_widen: Pointer


class CopyPixels(Signature):
    """Pixels `x_stride` apart from (y, x) on, end to end. As int16, it may write a vector past the last."""

    lines: Lines
    target: Pointer
    target_stride: Integer  # in elements
    image: Integer
    y: Integer
    x: Integer
    x_stride: Integer
    pixels: Integer
    channel: Integer
    channels: Integer


class LineCopier(Record):
    """Bytes are flipped, which adds `shift` to them. Widened to int16 they keep their values, so any padding fits."""

    copy: CopyPixels
    lines: Lines

    @classmethod
    def of(
        cls, isa: Isa, x: Array, element_bytes: int, shift: int, zero: int, most_elements: int, multiplier: int = 1
    ) -> LineCopier:
        widens = element_bytes > x.layout.dtype.itemsize
        lines = Lines(
            images=Images.of(isa, x),
            height=x.layout.shape[1],
            width=x.layout.shape[2],
            image_element_bytes=x.layout.dtype.itemsize,
            shift=128 * (x.layout.dtype.kind == "i") if widens else shift,
            padding=zero & 0xFFFF if element_bytes > 1 else (zero + shift & 0xFF) * 0x101,
            channel_multiplier=multiplier,
            bytes_to_widen=Scratch(most_elements + isa.vector_bytes // 2) if widens else None,
        )
        return cls(copy=Code(pixel_copier, isa, (element_bytes,)), lines=lines)


def _copy_bytes(copy: CopyPixels, target: Value, source: Runs, count: Value) -> None:
    code = copy.code
    images = copy.lines.images
    multiplier = copy.lines.channel_multiplier
    stride = copy.target_stride
    spacing = images.channel_stride
    flip = copy.lines.shift & SIGN_BIT
    once, repeated = code.either(multiplier == 1)
    with once:
        runs = Runs(source.start + copy.channel * spacing, source.stride)
        images.copy.runs(Runs(target, stride), runs, count=count, length=copy.channels, spacing=spacing, flip=flip)
    with repeated, code.loop(0, copy.channels) as index:
        runs = Runs(source.start + (copy.channel + index) // multiplier * spacing, source.stride)
        images.copy.runs(Runs(target + index, stride), runs, count=count, length=1, flip=flip)


def _copy_as_int16(copy: CopyPixels, isa: Isa, target: Value, source: Runs, count: Value) -> None:
    code = copy.code
    lines = copy.lines
    images = copy.lines.images
    stride = copy.target_stride
    from_bytes, from_int16 = code.either(lines.image_element_bytes == 1)
    with from_bytes:
        _copy_bytes(copy, lines.bytes_to_widen, source, count)
        with code.loop(0, count * stride, isa.vector_bytes // 2) as offset:
            values = (lines.bytes_to_widen + offset).load(I8 * (isa.vector_bytes // 2))
            (target + I16.size * offset).store(values.to(I16, signed=False) - lines.shift.to(I16))
    with from_int16:
        contiguous, scattered = code.either((lines.channel_multiplier == 1) & (images.channel_stride == I16.size))
        with contiguous:
            runs = Runs(source.start + copy.channel * I16.size, source.stride)
            images.copy.runs(Runs(target, I16.size * stride), runs, count=count, length=I16.size * copy.channels)
        with scattered, code.loop(0, copy.channels) as index:
            origin = source.start + (copy.channel + index) // lines.channel_multiplier * images.channel_stride
            with code.loop(0, count) as pixel:
                (target + I16.size * (pixel * stride + index)).store((origin + pixel * source.stride).load(I16))


def pixel_copier(module: Module, isa: Isa, element_bytes: int) -> None:
    fill, copy = define_fill(module, isa), CopyPixels.define(module)
    lines, stride = copy.lines, element_bytes * copy.target_stride
    on_image = (copy.y >= 0) & (copy.y < lines.height)
    first, end = inside(copy.x, copy.x_stride, lines.width, on_image.select(copy.pixels, 0))
    corner = lines.images.pixel(copy.image, copy.y, copy.x + first * copy.x_stride)
    source = Runs(corner, copy.x_stride * lines.images.pixel_stride)
    if element_bytes == 1:
        _copy_bytes(copy, copy.target + first * stride, source, end - first)
    else:
        _copy_as_int16(copy, isa, copy.target + first * stride, source, end - first)
    for start, count in (copy.target, first), (copy.target + end * stride, copy.pixels - end):
        fill.runs(Runs(start, stride), count=count, length=element_bytes * copy.channels, pattern=lines.padding)
