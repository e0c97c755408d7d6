"""A *reader* brings rows of A into scratch as bytes. This is what they share, and the reader of a plain matrix.

A row of int16 is read as two *planes*, its low bytes and its high ones, which are multiplied as two rows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from lowp._cpu.isa.base import Isa
from lowp._cpu.kernels.copy import Matrix, Runs
from lowp._cpu.llvm.ir import Module
from lowp._cpu.llvm.records import Integer, Pointer, Record, Signature
from lowp._cpu.ops.epilogue import SIGN_BIT, flip_shift, matrix
from lowp._cpu.program import Array, Code, Scratch


class ReadRows(Signature):
    """Copies part of each of some rows of A to `target`. It may write up to a vector past the end of each."""

    source: Pointer  # the reader's own record
    offset: Integer  # of the matrix, within its batch
    first_row: Integer
    rows: Integer
    first_k: Integer
    depth: Integer
    target: Pointer
    target_stride: Integer


class Reading(NamedTuple):
    """A reader as a job holds it: its code, and its record for each plane."""

    code: Code
    planes: Sequence[Record]
    shift: int  # what it adds to each value
    row_zero: Scratch | None = None  # if it chooses each row's zero point and scale
    row_scale: Scratch | None = None


Reader: TypeAlias = Callable[[int], Reading]
"""Gives the `Reading` for blocks of up to so many rows."""


def plane_flips(isa: Isa, dtype: np.dtype) -> list[int]:
    """What to XOR each byte of a value with, lowest first, to give it the signedness of A."""
    kinds = [np.dtype(np.uint8)] * (dtype.itemsize - 1) + [np.dtype(f"{dtype.kind}1")]
    return [flip_shift(kind, isa.a_is_unsigned) & SIGN_BIT for kind in kinds]


class _BytePlane(Record):
    matrix: Matrix
    flip: Integer


def matrix_rows(module: Module, isa: Isa) -> None:
    read = ReadRows.define(module)
    plane = _BytePlane.at(read.source)
    a = plane.matrix
    corner = a.data + read.offset + read.first_row * a.row_stride + read.first_k * a.column_stride
    target, source = Runs(read.target, read.target_stride), Runs(corner, a.row_stride)
    a.copy.runs(target, source, count=read.rows, length=read.depth, spacing=a.column_stride, flip=plane.flip)


def matrix_reader(isa: Isa, a: Array, row_stride: int) -> Reader:
    planes = [
        _BytePlane(matrix=matrix(isa, a.start + byte, row_stride, a.layout.column_stride), flip=flip)
        for byte, flip in enumerate(plane_flips(isa, a.layout.dtype))
    ]
    return lambda rows: Reading(Code(matrix_rows, isa), planes, flip_shift(a.layout.dtype, isa.a_is_unsigned))
