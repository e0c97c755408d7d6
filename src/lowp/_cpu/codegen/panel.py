"""One panel of B against a block of rows, from start values to stored results, in 32 bits.

    sum = raw + bias - a_zero * (column_sum - K * b_zero) - b_zero * row_sum

The terms may wrap: the plan comes here only if the true sum fits, and then the wrapped one equals it.
"""

from __future__ import annotations

from collections.abc import Sequence

from lowp._cpu.codegen.copy import Runs, scatter
from lowp._cpu.codegen.pack import padded_depth
from lowp._cpu.codegen.stage import StageCode, StageKind, column_vector
from lowp._cpu.codegen.tile import Extent, multiply
from lowp._cpu.ir import I16, I32, I64, PTR, Function, Module, Operand, Value
from lowp._cpu.isa import Isa
from lowp._cpu.isa.base import STRIP_HEADER_BYTES
from lowp._cpu.records import Job, Worker

# job, worker, A and its stride, B's panel, result, rows, first column, columns
_PARAMETERS = [PTR, PTR, PTR, I64, PTR, PTR, I64, I64, I64]


class _Panel:
    """The arguments that all of this module's functions share, and the scratch that they use."""

    def __init__(self, code: Function, isa: Isa, kind: StageKind) -> None:
        self.code, self.isa, self.kind = code, isa, kind
        self.job, self.worker = Job(code.arguments[0]), Worker(code.arguments[1])
        self.a, self.a_stride, self.b, self.out, self.rows, self.column, self.columns = code.arguments[2:9]
        self.strips = (self.columns + (isa.strip_columns - 1)) // isa.strip_columns
        self.row_bytes = 4 * isa.tile_columns
        self.start = self.worker.pointer + self.job.tile_at
        self.centred_sums = self.start + self.row_bytes
        self.row_starts = self.centred_sums + self.row_bytes
        self.sums = self.row_starts + isa.tile_rows * self.row_bytes
        self.results = self.sums + isa.tile_rows * self.row_bytes
        self.stage = StageCode(isa, self.job, kind, self.worker.first_column + self.column)
        self.row_scales = self.worker.row_scale
        self.rows_differ = (self.job.needs_row_sums | self.job.row_zero_step) != 0

    def a_zero(self, row: Operand) -> Value:
        return (self.worker.row_zero + row * self.job.row_zero_step).load(I32) + self.job.row_zero_shift.to(I32)

    def b_zero(self, offset: Operand, lanes: int) -> Value:
        return column_vector(self.job, "b_zero", self.column + offset, I32 * lanes, base=self.worker.b_zero)

    def start_values(self, seed: Function, row: Value, rows: Operand) -> tuple[Value, Value]:
        """Where a tile's start values are, and their stride."""
        with self.code.when(self.rows_differ):
            self.code.call(seed, None, *self.code.arguments[:9], row, rows)
        return self.rows_differ.select(self.row_starts, self.start), self.rows_differ.select(self.row_bytes, 0)

    def destination(self, row: Value, width: Operand, masked: bool = False) -> tuple[Value, Value, Value]:
        """Whether results `width` wide can go straight to `out`; where they go, and their stride."""
        direct = ((self.columns == width) | masked) & (self.job.out_column_stride == self.kind.result_bytes)
        target = direct.select(self.out + row * self.job.out_row_stride, self.results)
        return direct, target, direct.select(self.job.out_row_stride, 2 * self.row_bytes)

    def store(
        self,
        sums: Sequence[Sequence[Value]],
        row: Value,
        first: int,
        target: Value,
        stride: Value,
        masked: bool = False,
    ) -> None:
        """Writes the results for rows of up to four vectors, from the block's `row` and the panel's column `first`."""
        columns = range(first, first + len(sums[0]) * self.isa.lanes)
        scales = [self.row_scales + (row + index) * self.job.row_scale_step for index in range(len(sums))]
        for index, results in enumerate(self.stage.apply(sums, columns[:: self.isa.lanes], scales)):
            place = target + stride * index + first * self.kind.result_bytes
            if masked:
                place.store_where(results, self.code.constant(I16, columns) < self.columns.to(I16))
            else:
                place.store(results)

    def deliver(self, direct: Value, row: Value, rows: Operand) -> None:
        with self.code.when(~direct):
            out, results = self.out + row * self.job.out_row_stride, Runs(self.results, 2 * self.row_bytes)
            scatter(self.job, out, results, rows, self.columns, self.kind.element)


def _seed(module: Module, isa: Isa, kind: StageKind) -> Function:
    """Writes one tile's start values where they differ from row to row."""
    code = module.function("seed", [*_PARAMETERS, I64, I64])
    panel, (first_row, rows) = _Panel(code, isa, kind), code.arguments[-2:]
    offsets = range(0, isa.tile_columns, isa.lanes)
    starts = [(panel.start + 4 * offset).load(I32 * isa.lanes) for offset in offsets]
    centred = [(panel.centred_sums + 4 * offset).load(I32 * isa.lanes) for offset in offsets]
    b_zeros, first_zero = [panel.b_zero(offset, isa.lanes) for offset in offsets], panel.a_zero(0)
    with code.loop(0, rows) as row:
        values = [code.variable(start) for start in starts]
        with code.when(panel.job.row_zero_step != 0):
            difference = panel.a_zero(first_row + row) - first_zero
            for value, sums in zip(values, centred, strict=True):
                value.set(value - sums * difference)
        with code.when(panel.job.needs_row_sums != 0):
            row_sum = (panel.worker.pointer + panel.job.row_sums_at + 4 * (first_row + row)).load(I32)
            for value, b_zero in zip(values, b_zeros, strict=True):
                value.set(value - b_zero * row_sum)
        for offset, value in zip(offsets, values, strict=True):
            (panel.row_starts + row * panel.row_bytes + 4 * offset).store(value)
    return code


def _fused(module: Module, isa: Isa, kind: StageKind, seed: Function, strips: int, masked: bool = False) -> Function:
    """The panel's tiles of full height, whose sums go from registers through the stage."""
    width = strips * isa.strip_columns
    code = module.function(f"fused_{isa.tile_rows}x{width}", _PARAMETERS)
    panel = _Panel(code, isa, kind)
    extent = Extent(isa.tile_rows, strips, padded_depth(isa, panel.job.k))
    with code.loop(0, panel.rows - (isa.tile_rows - 1), isa.tile_rows) as row:
        start = panel.start_values(seed, row, isa.tile_rows)
        sums = multiply(isa, extent, panel.a + row * panel.a_stride, panel.a_stride, panel.b, *start)
        direct, target, stride = panel.destination(row, width, masked)
        panel.store(isa.sums_by_row(sums, isa.tile_rows), row, 0, target, stride, masked)
        panel.deliver(direct, row, isa.tile_rows)
    return code


def narrow_tiles(module: Module, isa: Isa, kind: StageKind) -> None:
    """Fused tiles for a last panel that has fewer columns than the others."""
    seed = _seed(module, isa, kind)
    code = module.function("narrow_tiles", _PARAMETERS)
    panel = _Panel(code, isa, kind)
    for strips in range(1, isa.tile_strips + 1):
        with code.when(panel.strips == strips):
            code.call(_fused(module, isa, kind, seed, strips, isa.masks_stores), None, *code.arguments)


def panels(module: Module, isa: Isa, kind: StageKind) -> None:
    seed = _seed(module, isa, kind)
    code = module.function("panel", _PARAMETERS)
    panel = _Panel(code, isa, kind)
    job = panel.job

    with code.loop(0, panel.strips) as strip:
        offset, vector = strip * isa.strip_columns, I32 * isa.strip_columns
        column_sums = (panel.b + strip * STRIP_HEADER_BYTES).load(vector)
        centred = column_sums - panel.b_zero(offset, vector.lanes) * job.k.to(I32)
        bias = column_vector(job, "bias", panel.worker.first_column + panel.column + offset, vector)
        (panel.centred_sums + 4 * offset).store(centred)
        (panel.start + 4 * offset).store(bias - centred * panel.a_zero(0))

    done = code.variable(0)
    if isa.sums_in_vectors:
        full = code.value(_fused(module, isa, kind, seed, isa.tile_strips))
        narrow = (panel.columns < isa.tile_columns) & (job.narrow_tiles != 0)
        with code.when((narrow | (panel.strips == isa.tile_strips)) & (panel.rows >= isa.tile_rows)):
            code.call(narrow.select(job.narrow_tiles, full), None, *code.arguments)
            done.set(panel.rows - panel.rows % isa.tile_rows)

    # Edges go through a tile of sums in scratch.
    with code.loop(done.get(), panel.rows, isa.tile_rows) as row:
        rows = (panel.rows - row).min(isa.tile_rows)
        start = panel.start_values(seed, row, rows)
        operands = panel.a + row * panel.a_stride, panel.a_stride, panel.b, padded_depth(isa, job.k)
        code.call(job.tile, None, *start, *operands, panel.sums, rows, panel.strips)
        group = min(4 * isa.lanes, isa.tile_columns)
        direct, target, stride = panel.destination(row, (panel.columns + (group - 1)) & -group)
        for first in range(0, isa.tile_columns, group):
            with code.when(panel.columns > first), code.loop(0, rows) as index:
                line, offsets = panel.sums + index * panel.row_bytes, range(first, first + group, isa.lanes)
                sums = [(line + 4 * offset).load(I32 * isa.lanes) for offset in offsets]
                panel.store([sums], row + index, first, target + index * stride, stride)
        panel.deliver(direct, row, rows)
