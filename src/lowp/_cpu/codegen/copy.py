"""The one routine that moves bytes between a user's array and scratch, so the one that must mind their edges."""

from __future__ import annotations

from typing import NamedTuple

from lowp._cpu.ir import I8, I64, PTR, Function, Module, Operand, Type, Value, interleave
from lowp._cpu.isa import Isa
from lowp._cpu.records import Job


class Runs(NamedTuple):
    """Equally spaced runs of bytes."""

    start: Value
    stride: Operand


def copy_runs(
    job: Job, target: Runs, source: Runs, count: Operand, length: Operand, step: Operand = 1, flip: Operand = 0
) -> None:
    """Copies `count` runs of `length` bytes, XORed with `flip`. The source's bytes lie `step` apart."""
    job.pointer.code.call(job.copy, None, *target, *source, count, length, step, flip)


def scatter(job: Job, out: Value, source: Runs, rows: Operand, columns: Value, element: Type) -> None:
    """Copies finished rows from scratch into the result, whatever its strides."""
    code = out.code
    contiguous, strided = code.either(job.out_column_stride == element.size)
    with contiguous:
        copy_runs(job, Runs(out, job.out_row_stride), source, rows, columns * element.size)
    with strided, code.loop(0, rows) as row, code.loop(0, columns) as column:
        value = (source.start + row * source.stride + column * element.size).load(element)
        (out + row * job.out_row_stride + column * job.out_column_stride).store(value)


def copy_function(module: Module, isa: Isa) -> Function:
    """Ragged ends are covered by a last move that overlaps the one before, so none passes a run's end."""
    code = module.function("copy", [PTR, I64, PTR, I64, I64, I64, I64, I64])
    target, target_stride, source, source_stride, count, length, step, flip = code.arguments
    flip = flip.to(I8)
    with code.when((count <= 0) | (length <= 0)):
        code.leave()

    with code.when((step == 1) | (length == 1)):
        joined = (source_stride == length) & (target_stride == length)
        runs, size = joined.select(1, count), joined.select(count * length, length)
        for width in (isa.vector_bytes >> halvings for halvings in range(isa.vector_bytes.bit_length())):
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

    with code.when((source_stride == 1) & (count >= 8) & (length >= 16)):  # a transposed matrix
        with code.loop(0, length, 16) as next_offset, code.loop(0, count, 8) as next_run:
            offset, run = next_offset.min(length - 16), next_run.min(count - 8)
            corner = source + offset * step + run
            lines = [(corner + line * step).load(I8 * 8) for line in range(16)]
            pairs = [x.shuffle(range(16), y) for x, y in zip(lines[::2], lines[1::2], strict=True)]
            for index, vector in enumerate(_transpose(pairs)):
                (target + (run + index) * target_stride + offset).store(vector ^ flip)
        code.leave()

    with code.loop(0, count) as run, code.loop(0, length) as offset:
        (target + run * target_stride + offset).store((source + run * source_stride + offset * step).load(I8) ^ flip)
    return code


def _transpose(pairs: list[Value]) -> list[Value]:
    """Eight vectors of two 8-byte lines each, as eight vectors that each hold one byte of all 16 lines."""
    zipped = [pair.shuffle([lane // 2 + lane % 2 * 8 for lane in range(16)]).view(Type("i", 16)) for pair in pairs]
    return [vector.view(I8) for vector in interleave(zipped)]
