"""What every product kernel shares: where its block lies in the result, and `alpha * sum + beta * c`."""

from __future__ import annotations

from collections.abc import Sequence

from lowp.gpu._cuda.ptx import Register, Writer
from lowp.gpu._views import ceil_div

MOST_BLOCKS = 65535  # along a grid's y and z
_GROUP_TILES = 16  # that neighbouring blocks walk down before they move across; see `Frame`


def grid_of(batch: int, down: int, across: int) -> tuple[tuple[int, int, int], int]:
    """The grid for that many tiles, and the `group` parameter."""
    group = max(min(down, _GROUP_TILES), ceil_div(down, MOST_BLOCKS))
    return (group * across, ceil_div(down, group), batch), group


class Frame:
    """Reads the parameters that all product kernels have, and ends a block that lies below the result.

    `n` is the pitch of the result's rows. Each operand is a stack of rows, and a step is how many of them lie
    between one matrix of the batch and the next.
    """

    def __init__(self, w: Writer, rows: int, columns: int) -> None:
        self._w = w
        self.m = w.parameter("m")
        self.n = w.parameter("n")
        self.thread = w("mov.u32", "%tid.x")
        self.batch = w("mov.u32", "%ctaid.z")
        # Neighbouring blocks walk down `group` tiles before they move across, so that they share operands in L2.
        group, x = w.parameter("group"), w("mov.u32", "%ctaid.x")
        self.top = w("mul.lo.u32", w("mad.lo.u32", w("mov.u32", "%ctaid.y"), group, w("rem.u32", x, group)), rows)
        self.left = w("mul.lo.u32", w("div.u32", x, group), columns)
        w.do("ret", when=w("setp.ge.u32", self.top, self.m))

    def first_row(self, operand: str) -> Register:
        """The row of a stack at which this block's matrix starts."""
        return self._w("mul.lo.u32", self.batch, self._w.parameter(f"{operand}_step"))

    def clamped(self, index: Register, size: Register) -> Register:
        """Rows and columns past the edge repeat the last, and their sums are never stored."""
        return self._w("min.u32", index, self._w("sub.u32", size, 1))


class AlphaBeta:
    """`alpha * sum + beta * c`, in float32. The strides of c are in bytes."""

    def __init__(self, w: Writer, frame: Frame, c_type: str | None) -> None:
        self._w = w
        self._frame = frame
        self._c_type = c_type
        self._alpha = w.parameter("alpha", "f32")
        if c_type:
            self._beta = w.parameter("beta", "f32")
            batch_stride = w.parameter("c_batch_stride", "u64")
            self._c = w("mad.lo.u64", w("cvt.u64.u32", frame.batch), batch_stride, w.parameter("c", "u64"))
            self._row_stride = w.parameter("c_row_stride")
            self._column_stride = w.parameter("c_column_stride")
            self._columns = w.parameter("c_columns")

    def __call__(self, sums: Sequence[Register], row: Register, column: Register) -> list[Register]:
        """The results for neighbouring sums of one row, from `column` on."""
        w, frame = self._w, self._frame
        values = [w("mul.rn.f32", value, self._alpha) for value in sums]
        if not self._c_type:
            return values
        line = w("mad.wide.u32", frame.clamped(row, frame.m), self._row_stride, self._c)
        for i, value in enumerate(values):
            at = w("mad.wide.u32", frame.clamped(w("add.u32", column, i), self._columns), self._column_stride, line)
            if self._c_type == "f16":
                term = w("cvt.f32.f16", w("ld.global.nc.b16", f"[{at}]"))
            else:
                term = w("ld.global.nc.b32", f"[{at}]")
            w.do("fma.rn.f32", value, term, self._beta, value)
        return values
