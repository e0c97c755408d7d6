"""The kernels around a product: copying with padding, summing rows, and the output stages that are not fused."""

from __future__ import annotations

from dataclasses import dataclass

from lowp.gpu._cuda.packing import shuffled
from lowp.gpu._cuda.ptx import WARP_THREADS, Operand, PtxModule, Register, Writer
from lowp.gpu._tiles import QUAD_BYTES
from lowp.gpu._views import ceil_div

_THREAD_BITS = 8
THREADS = 1 << _THREAD_BITS
TABLE_NAMES = ("a_zero_point", "b_zero_point", "bias", "multiplier", "right_shift", "offset")


def spread(matrices: int, rows: int, columns: int) -> tuple[tuple[int, int, int], dict[str, int]]:
    """The grid and parameters that give each element of a stack of matrices a thread."""
    column_bits = min((columns - 1).bit_length(), _THREAD_BITS)  # a block takes several rows if they are short
    across = ceil_div(columns, 1 << column_bits)
    blocks = across * ceil_div(matrices * rows, THREADS >> column_bits)
    sizes = {"matrices": matrices, "rows": rows, "columns": columns, "column_bits": column_bits, "across": across}
    return (blocks, 1, 1), sizes


class _Element:
    """The element that `spread` gives this thread. Threads with none end here."""

    def __init__(self, w: Writer) -> None:
        thread, block = w("mov.u32", "%tid.x"), w("mov.u32", "%ctaid.x")
        rows = w.parameter("rows")
        bits = w.parameter("column_bits")
        across = w.parameter("across")
        self.columns = w.parameter("columns")
        down = w("shr.u32", thread, bits)
        left = w("shl.b32", w("rem.u32", block, across), bits)
        top = w("shl.b32", w("div.u32", block, across), w("sub.u32", _THREAD_BITS, bits))
        self.column = w("add.u32", left, w("sub.u32", thread, w("shl.b32", down, bits)))
        self.line = w("add.u32", top, down)  # counted through the whole stack
        self.matrix = w("div.u32", self.line, rows)
        self.row = w("rem.u32", self.line, rows)
        w.do("ret", when=w("setp.ge.u32", self.column, self.columns))
        w.do("ret", when=w("setp.ge.u32", self.matrix, w.parameter("matrices")))


@dataclass(frozen=True)
class CopyKernel:
    """Fills a dense stack of matrices from one with any strides, in bytes. What that one lacks becomes zeros."""

    itemsize: int

    def write(self) -> PtxModule:
        w = Writer()
        element = _Element(w)
        source = w.parameter("source", "u64")
        for axis, index in ("matrix", element.matrix), ("row", element.row), ("column", element.column):
            source = w("mad.lo.u64", w("cvt.u64.u32", index), w.parameter(f"{axis}_stride", "u64"), source)
        has_row = w("setp.lt.u32", element.row, w.parameter("source_rows"))
        has_column = w("setp.lt.u32", element.column, w.parameter("source_columns"))
        value = w("mov.b32", 0)
        w.do(f"ld.global.nc.u{8 * self.itemsize}", value, f"[{source}]", when=w("and.pred", has_row, has_column))
        index = w("mad.wide.u32", element.line, element.columns, w("cvt.u64.u32", element.column))
        target = w("mad.lo.u64", index, self.itemsize, w.parameter("out", "u64"))
        w.do(f"st.global.u{8 * self.itemsize}", f"[{target}]", value)
        return w.module(THREADS)


@dataclass(frozen=True)
class LineSums:
    """The int64 sum of each of `lines` rows of bytes, with a warp for each. `pitch` is a multiple of 16."""

    byte_type: str  # s8 or u8

    def write(self) -> PtxModule:
        w = Writer()
        pitch, thread = w.parameter("pitch"), w("mov.u32", "%tid.x")
        lane = w("and.b32", thread, WARP_THREADS - 1)
        line = w("mad.lo.u32", w("mov.u32", "%ctaid.x"), THREADS // WARP_THREADS, w("shr.u32", thread, 5))
        w.do("ret", when=w("setp.ge.u32", line, w.parameter("lines")))
        source = w("mad.wide.u32", line, pitch, w.parameter("source", "u64"))
        total = w("mov.b64", 0)
        done = w("mov.b32", 0)
        ones = w("mov.b32", 0x01010101)

        w.label("LOOP")
        offset = w("mad.lo.u32", lane, QUAD_BYTES, done)
        at = w("add.u64", source, w("cvt.u64.u32", offset))
        part = w("mov.b32", 0)
        for word in w.load_quad("global.nc", f"[{at}]", w("setp.lt.u32", offset, pitch)):
            part = w(f"dp4a.{self.byte_type[0]}32.s32", word, ones, part)
        w.do("add.s64", total, total, w("cvt.s64.s32", part))
        w.do("add.u32", done, done, WARP_THREADS * QUAD_BYTES)
        w.do("bra", "LOOP", when=w("setp.lt.u32", done, pitch))

        for distance in 16, 8, 4, 2, 1:  # adds up the warp's totals, which a shuffle moves 32 bits at a time
            halves = w("cvt.u32.u64", total), w("cvt.u32.u64", w("shr.u64", total, 32))
            low, high = (w("cvt.u64.u32", w("shfl.sync.bfly.b32", half, distance, 31, -1)) for half in halves)
            total = w("add.s64", total, w("or.b64", low, w("shl.b64", high, 32)))
        target = w("mad.wide.u32", line, 8, w.parameter("out", "u64"))
        w.do("st.global.b64", f"[{target}]", total, when=w("setp.eq.u32", lane, 0))
        return w.module(THREADS)


def _shift_rounding(w: Writer, x: Register, shift: Operand, *, ties_away: bool = False) -> Register:
    """x / 2**shift to the nearest integer, in 64 bits. Ties go away from zero, or else up."""
    midpoint = w("shr.u64", w("shl.b64", w("mov.b64", 1), shift), 1)
    if ties_away:
        midpoint = w("max.s64", w("add.s64", midpoint, w("shr.s64", x, 63)), 0)
    return w("shr.s64", w("add.s64", x, midpoint), shift)


def _apply_stage(w: Writer, rounding: str, total: Register, entries: dict[str, Register]) -> Register:
    """The `reference` of the FixedPoint or IntegerScale that has this rounding, before its clamp."""
    multiplier, offset = entries["multiplier"], entries["offset"]
    shift = w("cvt.u32.u64", entries["right_shift"])
    if rounding in ("floor", "nearest"):
        product = w("mul.lo.s64", w("add.s64", total, offset), multiplier)
        if rounding == "floor":
            return w("shr.s64", product, shift)
        return _shift_rounding(w, product, shift, ties_away=True)
    if rounding == "single":
        scaled = _shift_rounding(w, w("mul.lo.s64", total, multiplier), w("add.s32", shift, 31))
    else:
        x = w("shl.b64", total, w("max.s32", w("sub.s32", 0, shift), 0))
        x = w("min.s64", w("max.s64", x, -(2**31)), 2**31 - 1)
        high = _shift_rounding(w, w("mul.lo.s64", x, multiplier), 31)
        scaled = _shift_rounding(w, high, w("max.s32", shift, 0), ties_away=rounding == "double")
    return w("add.s64", scaled, offset)


@dataclass(frozen=True)
class FinishKernel:
    """Turns bare int32 sums into results, in 64 bits, with any zero points and any stage.

    The sums come in `slabs`, one for each slice of the depth. The table is int32: an overflow flag, and then a strided
    array for each of TABLE_NAMES. Row or column sums that no zero point needs have the address 0.
    """

    rounding: str | None  # of a FixedPoint or an IntegerScale, whose names differ; None for an Accumulator

    def write(self) -> PtxModule:
        w = Writer()
        element = _Element(w)
        matrix = element.matrix
        row = element.row
        column = element.column
        line = w("mad.lo.u32", matrix, w.parameter("out_step"), row)
        table = w.parameter("table", "u64")

        def look_up(name: str) -> Register:
            index = w.parameter(f"{name}_start")
            for axis, at in ("matrix", matrix), ("row", row), ("column", column):
                index = w("mad.lo.u32", at, w.parameter(f"{name}_{axis}_stride"), index)
            return w("cvt.s64.s32", w("ld.global.b32", f"[{w('mad.wide.u32', index, 4, table)}]"))

        def line_sum(operand: str, index: Register) -> Register:
            sums, value = w.parameter(f"{operand}_sums", "u64"), w("mov.b64", 0)
            at = w("mad.wide.u32", w("mad.lo.u32", matrix, w.parameter(f"{operand}_step"), index), 8, sums)
            w.do("ld.global.nc.b64", value, f"[{at}]", when=w("setp.ne.u64", sums, 0))
            return value

        entries = {name: look_up(name) for name in TABLE_NAMES}
        total, slabs = w("mov.b64", entries["bias"]), w.parameter("slabs")
        index = w("mad.wide.u32", line, w.parameter("sums_pitch"), w("cvt.u64.u32", column))
        source = w("mad.lo.u64", index, 4, w.parameter("sums", "u64"))
        slab_bytes = w.parameter("slab_bytes", "u64")
        w.label("LOOP")
        w.do("add.s64", total, total, w("cvt.s64.s32", w("ld.global.nc.b32", f"[{source}]")))
        w.do("add.u64", source, source, slab_bytes)
        w.do("sub.u32", slabs, slabs, 1)
        w.do("bra", "LOOP", when=w("setp.ne.u32", slabs, 0))

        # sum((a - za) * (b - zb)) = sum(a * b) - za * sum(b) - zb * sum(a - za)
        za, zb = entries["a_zero_point"], entries["b_zero_point"]
        centred_row = w("sub.s64", line_sum("a", row), w("mul.lo.s64", za, w.parameter("k", "u64")))
        total = w("sub.s64", total, w("mul.lo.s64", za, line_sum("b", shuffled(w, column))))
        total = w("sub.s64", total, w("mul.lo.s64", zb, centred_row))

        too_low = w("setp.lt.s64", total, w.parameter("lowest_sum", "u64"))
        too_high = w("setp.gt.s64", total, w.parameter("highest_sum", "u64"))
        w.do("st.global.b32", f"[{table}]", 1, when=w("or.pred", too_low, too_high))
        if self.rounding:
            total = _apply_stage(w, self.rounding, total, entries)
            total = w("min.s64", w("max.s64", total, w.parameter("lowest", "u64")), w.parameter("highest", "u64"))

        itemsize, word = w.parameter("itemsize"), w("cvt.u32.u64", total)
        index = w("mad.wide.u32", line, element.columns, w("cvt.u64.u32", column))
        target = w("mad.lo.u64", index, w("cvt.u64.u32", itemsize), w.parameter("out", "u64"))
        for size in 1, 2, 4, 8:
            value = total if size == 8 else word
            w.do(f"st.global.u{8 * size}", f"[{target}]", value, when=w("setp.eq.u32", itemsize, size))
        return w.module(THREADS)
