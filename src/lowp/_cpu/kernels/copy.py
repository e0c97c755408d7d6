"""The one routine that moves bytes between a user's array and scratch, so the one that must mind their edges."""

from __future__ import annotations

from typing import NamedTuple

from lowp._cpu.isa.base import Isa
from lowp._cpu.llvm.ir import I8, I16, Module, Operand, Type, Value, concatenate, interleave
from lowp._cpu.llvm.records import Integer, Pointer, Record, Signature


class Runs(NamedTuple):
    """Equally spaced runs of bytes."""

    start: Value
    stride: Operand


class Copy(Signature):
    """Copies `count` runs of `length` bytes, XORed with `flip`. The source's bytes lie `spacing` apart."""

    target: Pointer
    target_stride: Integer
    source: Pointer
    source_stride: Integer
    count: Integer
    length: Integer
    spacing: Integer
    flip: Integer

    def runs(
        self, target: Runs, source: Runs, *, count: Operand, length: Operand, spacing: Operand = 1, flip: Operand = 0
    ) -> None:
        places = {"target": target.start, "target_stride": target.stride}
        places |= {"source": source.start, "source_stride": source.stride}
        self(**places, count=count, length=length, spacing=spacing, flip=flip)


class Matrix(Record):
    """A user's array of two axes, with the code that can move its bytes."""

    data: Pointer
    row_stride: Integer
    column_stride: Integer
    copy: Copy

    def scatter(self, corner: Value, source: Runs, rows: Operand, columns: Value, element_bytes: int) -> None:
        """Copies finished rows from scratch to this matrix, from `corner` on."""
        code, element = corner.code, Type("i", 8 * element_bytes)
        contiguous, strided = code.either(self.column_stride == element_bytes)
        with contiguous:
            self.copy.runs(Runs(corner, self.row_stride), source, count=rows, length=columns * element_bytes)
        with strided, code.loop(0, rows) as row, code.loop(0, columns) as column:
            value = (source.start + row * source.stride + column * element_bytes).load(element)
            (corner + row * self.row_stride + column * self.column_stride).store(value)


class Fill(Signature):
    """Sets `count` runs of `length` bytes to a 16-bit pattern."""

    target: Pointer
    stride: Integer
    count: Integer
    length: Integer
    pattern: Integer

    def runs(self, target: Runs, *, count: Operand, length: Operand, pattern: Value) -> None:
        with pattern.code.when(pattern.code.value(count) > 0):
            self(target=target.start, stride=target.stride, count=count, length=length, pattern=pattern)


def define_fill(module: Module, isa: Isa) -> Fill:
    fill = Fill.define(module, "fill")
    code, joined = fill.code, fill.stride == fill.length
    runs, size = joined.select(1, fill.count), joined.select(fill.count * fill.length, fill.length)
    pattern = fill.pattern.to(I16).splat(isa.vector_bytes // 2).view(I8)
    for width in _halving(isa.vector_bytes):
        with code.when(size >= width):
            with code.loop(0, runs) as run, code.loop(0, size, width) as offset:
                (fill.target + run * fill.stride + offset.min(size - width)).store(pattern[:width])
            code.leave()
    return fill


def _halving(width: int) -> list[int]:
    return [width >> halvings for halvings in range(width.bit_length())]


def copier(module: Module, isa: Isa) -> None:
    """Ragged ends are covered by a last move that overlaps the one before, so none passes a run's end."""
    copy = Copy.define(module)
    code = copy.code
    count = copy.count
    length = copy.length
    spacing = copy.spacing
    flip = copy.flip.to(I8)
    target = copy.target
    target_stride = copy.target_stride
    source = copy.source
    source_stride = copy.source_stride
    with code.when((count <= 0) | (length <= 0)):
        code.leave()

    with code.when((spacing == 1) | (length == 1)):
        joined = (source_stride == length) & (target_stride == length)
        runs, size = joined.select(1, count), joined.select(count * length, length)
        for width in _halving(isa.vector_bytes):
            with code.when(size >= width):
                mask = flip.splat(width)
                with code.loop(0, runs) as run:
                    origin, destination = source + run * source_stride, target + run * target_stride
                    if width == isa.vector_bytes:
                        with code.loop(0, size - width, width) as offset:
                            (destination + offset).store((origin + offset).load(I8 * width) ^ mask)
                    elif width > 1:
                        destination.store(origin.load(I8 * width) ^ mask)
                    (destination + (size - width)).store((origin + (size - width)).load(I8 * width) ^ mask)
                code.leave()

    with code.when(spacing == 2):  # one byte of each int16
        for width in sorted({isa.vector_bytes, 16, 4}, reverse=True):
            with code.when(length >= width):
                with code.loop(0, count) as run, code.loop(0, length, width) as next_offset:
                    offset = next_offset.min(length - width)
                    values = _every_other_byte(source + run * source_stride + 2 * offset, width)
                    (target + run * target_stride + offset).store(values ^ flip)
                code.leave()

    with code.when((source_stride == 1) & (count >= 8) & (length >= 16)):  # a transposed matrix
        with code.loop(0, length, 16) as next_offset, code.loop(0, count, 8) as next_run:
            offset, run = next_offset.min(length - 16), next_run.min(count - 8)
            corner = source + offset * spacing + run
            lines = [(corner + line * spacing).load(I8 * 8) for line in range(16)]
            pairs = [x.shuffle(range(16), y) for x, y in zip(lines[::2], lines[1::2], strict=True)]
            for index, vector in enumerate(_transpose(pairs)):
                (target + (run + index) * target_stride + offset).store(vector ^ flip)
        code.leave()

    with code.loop(0, count) as run, code.loop(0, length) as offset:
        (target + run * target_stride + offset).store((source + run * source_stride + offset * spacing).load(I8) ^ flip)


def _every_other_byte(source: Value, count: int) -> Value:
    """The second load starts a byte early, so as to end with the last byte that is wanted."""
    first, second = ((source + offset).load(I16 * (count // 2)) for offset in (0, count - 1))
    return concatenate([first & 0xFF, second.shift_in_zeros(8)]).to(I8)


def _transpose(pairs: list[Value]) -> list[Value]:
    """Eight vectors of two 8-byte lines each, as eight vectors that each hold one byte of all 16 lines."""
    zipped = [pair.shuffle([lane // 2 + lane % 2 * 8 for lane in range(16)]).view(I16) for pair in pairs]
    return [vector.view(I8) for vector in interleave(zipped)]
