"""A product on tensor cores: float16 summed in float32, or 8 bits summed in int32, with its output stage fused.

A's rows and B's packed columns are `pitch` bytes apart, of which `depth` are multiplied; both are multiples of 16.
The result's pitch, `n`, is a multiple of 8.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lowp.gpu._cuda.frame import AlphaBeta, Frame
from lowp.gpu._cuda.packing import COLUMN_GROUP, LOW_BYTES, LOW_HALVES, RUN, interleave
from lowp.gpu._cuda.ptx import PtxModule, Register, Writer
from lowp.gpu._cuda.tensor_loops import MmaLoop, TensorLoop, WgmmaLoop
from lowp.gpu._cuda.tensor_tiles import SMALL_TILES, STRIP_ROWS, TensorTile
from lowp.gpu._views import round_up

_ENTRY_BYTES = 16  # of one column in `column_table`


def column_table(
    n: int,
    constant: np.ndarray | int = 0,
    b_zero_point: np.ndarray | int = 0,
    multiplier: np.ndarray | int = 0,
    shift: np.ndarray | int = 0,
) -> np.ndarray:
    """What an 8-bit kernel knows of each column. Sums may wrap on the way, so `constant` need not fit int32."""
    table = np.zeros((round_up(n, COLUMN_GROUP), 4), np.int64)
    for field, values in enumerate((constant, b_zero_point, multiplier, shift)):
        table[:n, field] = values
    table[:, 1] *= -1  # the kernel adds the row sum times this
    return table.astype(np.int32)


class _RunOfSums(NamedTuple):
    """A thread's sums for eight neighbouring columns of one row."""

    sums: Sequence[Register]
    row: Register
    row_sum: Register | None


# An epilogue has two steps, so that what it loads for some columns serves all of their rows. It takes the first of
# eight columns, and gives a function from a run of sums there to the words to store.
_Epilogue = Callable[[Register], Callable[[_RunOfSums], list[Register]]]


def _halves(w: Writer, scaling: AlphaBeta) -> _Epilogue:
    def to_words(run: _RunOfSums, column: Register) -> list[Register]:
        values = scaling(run.sums, run.row, column)
        return [w("cvt.rn.f16x2.f32", high, low) for low, high in zip(values[::2], values[1::2], strict=True)]

    return lambda column: lambda run: to_words(run, column)


def _integers(w: Writer, *, to_codes: bool) -> _Epilogue:
    table = w.parameter("table", "u64")
    if to_codes:
        zero_point = w.parameter("zero_point")
        lowest = w("sub.s32", w.parameter("lowest"), zero_point)
        highest = w("sub.s32", w.parameter("highest"), zero_point)

    def requantize(value: Register, multiplier: Register, shift: Register) -> Register:
        """FixedPoint's "double" rounding, for a right shift of 0 or more. No step can overflow."""
        high = w("cvt.u32.u64", w("shr.s64", w("mad.wide.s32", value, multiplier, 1 << 30), 31))
        rounds = w("min.s32", shift, 1)
        value = w("mad.lo.s32", w("shr.s32", high, 31), rounds, high)  # ties go away from zero
        value = w("shr.s32", w("add.s32", w("shr.s32", value, w("sub.s32", shift, rounds)), rounds), rounds)
        return w("add.s32", w("min.s32", w("max.s32", value, lowest), highest), zero_point)

    def at(column: Register) -> Callable[[_RunOfSums], list[Register]]:
        first = w("mad.wide.u32", column, _ENTRY_BYTES, table)
        entries = [w.load_quad("global.nc", f"[{first}+{_ENTRY_BYTES * i}]") for i in range(RUN)]

        def to_words(run: _RunOfSums) -> list[Register]:
            values = []
            for total, (constant, minus_zero_point, multiplier, shift) in zip(run.sums, entries, strict=True):
                value = w("add.s32", total, constant)
                if run.row_sum:
                    value = w("mad.lo.s32", run.row_sum, minus_zero_point, value)
                values.append(requantize(value, multiplier, shift) if to_codes else value)
            return interleave(w, interleave(w, values, LOW_BYTES), LOW_HALVES) if to_codes else values

        return to_words

    return at


def _store(loop: TensorLoop, epilogue: _Epilogue, itemsize: int) -> None:
    w = loop.w
    frame = loop.frame
    tile = loop.tile
    first_row = w("add.u32", w("mad.lo.u32", loop.down, STRIP_ROWS, frame.top), w("shr.u32", loop.lane, 2))
    warp_left = w("mad.lo.u32", loop.across, tile.warp_columns, frame.left)
    first_column = w("mad.lo.u32", w("and.b32", loop.lane, 3), RUN, warp_left)
    out = w("mad.wide.u32", first_column, itemsize, w.parameter("out", "u64"))
    matrix_top, pitch = frame.first_row("out"), w("mul.lo.u32", frame.n, itemsize)

    lines = []  # each of a thread's rows, with all its sums, and where they go
    for i, (strip, row_sums) in enumerate(zip(loop.sums, loop.row_sums, strict=True)):
        for half in 0, 1:  # of each four sums, two are in a strip's upper eight rows and two in its lower
            row = w("add.u32", first_row, tile.row_step * i + 8 * half)
            sums = [total for j, total in enumerate(strip) if j // 2 % 2 == half]
            target = w("mad.wide.u32", w("add.u32", matrix_top, row), pitch, out)
            lines.append((_RunOfSums(sums, row, row_sums[2 * half] if row_sums else None), target))

    for group in range(tile.warp_columns // COLUMN_GROUP):
        column = w("add.u32", first_column, COLUMN_GROUP * group)
        w.do("ret", when=w("setp.ge.u32", column, frame.n))
        to_words = epilogue(column)
        for line, target in lines:
            words = to_words(line._replace(sums=line.sums[RUN * group :][:RUN]))
            inside = w("setp.lt.u32", line.row, frame.m)
            for start in range(0, len(words), 4):
                piece, offset = words[start : start + 4], itemsize * COLUMN_GROUP * group + 4 * start
                w.do(f"st.global.v{len(piece)}.b32", f"[{target}+{offset}]", piece, when=inside)


@dataclass(frozen=True)
class TensorKernel:
    tile: TensorTile
    a_type: str  # f16, or s8 or u8 with a B of int8
    itemsize: int  # of a result: 2 for float16, 4 for sums and 1 for FixedPoint's codes
    row_sums: bool = False  # needed where B has a zero point
    with_c: bool = False

    def write(self) -> PtxModule:
        w = Writer()
        tile = self.tile
        hopper = self.tile.name == "wgmma"
        frame = Frame(w, tile.rows, tile.columns)
        loop = (WgmmaLoop if hopper else MmaLoop)(w, frame, tile, self.a_type, row_sums=self.row_sums)
        loop.write()
        if self.a_type == "f16":
            epilogue = _halves(w, AlphaBeta(w, frame, "f16" if self.with_c else None))
        else:
            epilogue = _integers(w, to_codes=self.itemsize == 1)
        _store(loop, epilogue, self.itemsize)
        # For sm_120 the assembler would spill here, to fit more blocks than shared memory has room for.
        least_blocks = 4 if self.row_sums and tile == SMALL_TILES[0] else 0
        return w.module(tile.threads, tile.shared_bytes, hopper=hopper, least_blocks=least_blocks)
