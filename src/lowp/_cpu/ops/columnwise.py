"""The epilogue of convolutions whose weights are centred beforehand: a start value for each column, then the stage.

Raw sums always fit 32 bits. If the start values may take them past that, or past what the stage accepts, the
epilogue is *wide*: it adds them last, in 64 bits, and checks.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lowp._cpu.isa.base import Isa
from lowp._cpu.kernels.copy import Matrix, Runs
from lowp._cpu.llvm.ir import BOOL, F64, I32, I64, Type, Value
from lowp._cpu.llvm.records import Pointer, Record
from lowp._cpu.ops import parcels
from lowp._cpu.ops.epilogue import PackedStage
from lowp._cpu.ops.parcels import Vector
from lowp._cpu.ops.stage import StageCode, StageKind, StageParcel
from lowp._cpu.ops.wide import add_wide, needs_check, refused_columns, report_if_any, wide_type
from lowp._cpu.program import Constant, Worker


def _start_type(kind: StageKind, wide: bool) -> Type:
    return wide_type(kind) if wide else I32


class _Starts(Record):
    values: Vector


class Columnwise(Record):
    starts: Pointer
    stage: Pointer


class PackedColumnwise(NamedTuple):
    stage: PackedStage
    wide: bool
    starts: np.ndarray

    @classmethod
    def of(cls, stage: PackedStage, wide: bool, starts: np.ndarray) -> PackedColumnwise:
        dtype = {I32: np.int32, I64: np.int64, F64: np.float64}[_start_type(stage.kind, wide)]
        values = parcels.PerColumn(starts.astype(dtype), dtype)  # int32 may wrap, like the sums that it starts
        return cls(stage, wide, parcels.pack(_Starts, values=values))

    @property
    def nbytes(self) -> int:
        return self.starts.nbytes + self.stage.parcel.nbytes

    def record(self) -> Columnwise:
        return Columnwise(starts=Constant(self.starts), stage=Constant(self.stage.parcel))


class ColumnwiseCode:
    """Generates the epilogue for rows that are `vectors` vectors wide.

    `order` is the column in each lane, if that is not the lane's own number.
    """

    def __init__(
        self, isa: Isa, kind: StageKind, wide: bool, record: Columnwise, vectors: int, order: Sequence[int] = ()
    ) -> None:
        self._isa = isa
        self._kind = kind
        self._wide = wide
        self._record = record
        self._code, self._width = record.pointer.code, vectors * isa.lanes
        self._lanes, self._order = range(0, self._width, isa.lanes), order or range(self._width)
        self._start_type = _start_type(kind, wide)
        self._checks = wide and needs_check(kind)
        self._overflowed = self._code.variable(0, BOOL * self._width)

    def _starts(self, column: Value) -> list[Value]:
        parcel, vector = _Starts.at(self._record.starts), self._start_type * self._isa.lanes
        return [parcels.load(parcel, parcel.values, column, vector, lane) for lane in self._lanes]

    def first_sums(self, column: Value) -> list[Value]:
        """What a row's int32 sums start from."""
        return [self._code.value(0, I32 * self._isa.lanes)] * len(self._lanes) if self._wide else self._starts(column)

    def results(self, rows: Sequence[Sequence[Value]], column: Value, counts: Sequence[Value]) -> list[Value]:
        """Each row's results, in lane order. Only its first `counts` columns can overflow."""
        stage = StageCode(self._isa, self._kind, self._record.stage, column)
        if self._wide:
            rows = add_wide(self._kind, rows, self._starts(column))
        if self._checks:
            for sums, count in zip(rows, counts, strict=True):
                wanted = self._code.constant(I32, self._order) < count.min(self._width).to(I32)
                self._overflowed.set(self._overflowed | refused_columns(stage, [sums]) & wanted)
        row_scale = self._record.stage + StageParcel.offset("row_scale")
        return list(stage.apply(rows, self._lanes, [row_scale] * len(rows)))

    def store(
        self, rows: Sequence[Sequence[Value]], column: Value, extent: tuple[Value, Value], out: Matrix, places: Places
    ) -> None:
        """Finishes a tile, of which only `extent`'s rows and columns are wanted."""
        count, columns = extent
        size = self._kind.result_bytes
        code = self._code
        masked = self._isa.masks_stores
        direct = (count >= len(rows)) & (out.column_stride == size) & ((columns == self._width) | masked)
        target = direct.select(places.corner, places.spare)
        stride = direct.select(out.row_stride, size * self._width)
        counts = [(count > row).select(columns, 0) for row in range(len(rows))]
        for row, values in enumerate(self.results(rows, column, counts)):
            self._isa.store_first(target + stride * row, values, columns)
        with code.when(~direct):
            out.scatter(places.corner, Runs(places.spare, size * self._width), count.min(len(rows)), columns, size)

    def report(self, worker: Worker) -> None:
        """Call it once, after the last tile."""
        if self._checks:
            report_if_any(self._overflowed, worker)


class Places(NamedTuple):
    corner: Value  # of a tile in the result
    spare: Value  # scratch for a whole tile's results
