"""A window sliding over NHWC images, as generated code sees it."""

from __future__ import annotations

from lowp._cpu.isa.base import Isa
from lowp._cpu.kernels.copy import Copy, copier
from lowp._cpu.layout import Layout
from lowp._cpu.llvm.ir import Operand, Value
from lowp._cpu.llvm.records import Integer, Pointer, Record
from lowp._cpu.program import Array, Code
from lowp._spec.window import Window


def inside(origin: Value, stride: Operand, size: Value, count: Value) -> tuple[Value, Value]:
    """The range of i in [0, count) for which `origin + i * stride` lies in [0, size)."""
    first = (-origin).max(0).parts(stride).min(count)
    return first, (size - origin).max(0).parts(stride).clip(first, count)


class Slide(Record):
    """How a window slides along one axis of an image."""

    length: Integer  # of the image
    outputs: Integer
    taps: Integer
    stride: Integer
    dilation: Integer
    padding: Integer  # before the image

    @classmethod
    def of(cls, window: Window, axis: int, x: Layout) -> Slide:
        length = x.shape[1 + axis]
        return cls(
            length=length,
            outputs=window.outputs(axis, length),
            taps=window.size[axis],
            stride=window.stride[axis],
            dilation=window.dilation[axis],
            padding=window.padding_for(axis, length)[0],
        )

    def origin(self, output: Value) -> Value:
        """Where in the image this output's first tap is."""
        return output * self.stride - self.padding

    def extent(self, outputs: Value) -> Value:
        """How many pixels of the padded image this many neighbouring outputs span."""
        return (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    def taps_inside(self, output: Value) -> tuple[Value, Value]:
        return inside(self.origin(output), self.dilation, self.length, self.taps)


class Images(Record):
    data: Pointer
    image_stride: Integer
    line_stride: Integer
    pixel_stride: Integer
    channel_stride: Integer
    copy: Copy

    @classmethod
    def of(cls, isa: Isa, x: Array, offset: int = 0) -> Images:
        image_stride, line_stride, pixel_stride, _ = x.layout.strides
        return cls(
            data=x.start + offset,
            image_stride=image_stride,
            line_stride=line_stride,
            pixel_stride=pixel_stride,
            channel_stride=x.layout.column_stride,
            copy=Code(copier, isa),
        )

    def pixel(self, image: Value, y: Value, x: Value) -> Value:
        return self.data + image * self.image_stride + y * self.line_stride + x * self.pixel_stride
