"""One panel of B against a block of rows, from start values to stored results, in 32 bits.

The terms may wrap: the plan comes here only if the true sum fits, and then the wrapped one equals it.
If only the bias can take it further, that is added last, in 64 bits, and checked: a *late bias*.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

from lowp._cpu.kernels.base import Microkernel, Multiply, tiles
from lowp._cpu.kernels.copy import Matrix, Runs
from lowp._cpu.kernels.registers import RegisterTile
from lowp._cpu.llvm.ir import I32, I64, Module, Operand, Value
from lowp._cpu.llvm.records import Integer, Pointer, Record, Signature
from lowp._cpu.ops.epilogue import Block, Terms
from lowp._cpu.ops.stage import VECTORS_AT_ONCE, HeldStage, StageCode, StageKind
from lowp._cpu.ops.wide import add_late_bias, needs_check, refused_columns, report_if_any
from lowp._cpu.program import Code, Scratch, Worker, chosen
from lowp._cpu.sizes import parts
from lowp._spec.symbols import is_zero


class Tiles(Record):
    """The functions that multiply a tile of a whole panel, and of a narrow last one. Each is null if not needed."""

    whole: Multiply
    narrow: Multiply

    @classmethod
    def of(cls, micro: Microkernel, columns: int) -> Tiles:
        whole_panels, other_strips = divmod(parts(columns, micro.strip_columns), micro.tile_strips)
        return cls(
            whole=Code(tiles, micro, (micro.tile_strips,)) if not is_zero(whole_panels) else None,
            narrow=chosen(
                other_strips, [None, *(Code(tiles, micro, (strips,)) for strips in range(1, micro.tile_strips))]
            ),
        )

    def multiply(self, micro: Microkernel, strips: Value, **operands: Operand) -> None:
        function = (strips == micro.tile_strips).select(self.whole.pointer, self.narrow.pointer)
        Multiply.at(function)(**operands)


class PanelWork(Record):
    terms: Terms
    out: Matrix
    tiles: Tiles
    row_sums: Pointer
    start: Pointer  # one row of start values, for the block's first zero point
    centred_sums: Pointer  # each column's sum less k times its zero point
    row_starts: Pointer  # a tile's start values, where they differ from row to row
    sums: Pointer  # of an edge tile
    results: Pointer  # for those that cannot go straight to `out`

    @classmethod
    def of(
        cls, micro: Microkernel, kind: StageKind, terms: Terms, out: Matrix, columns: int, row_sums: Scratch
    ) -> PanelWork:
        rows = micro.height(1)
        return cls(
            terms=terms,
            out=out,
            tiles=Tiles.of(micro, columns),
            row_sums=row_sums,
            start=Scratch(micro.sums_stride),
            centred_sums=Scratch(micro.sums_stride),
            row_starts=Scratch(rows * micro.sums_stride),
            sums=Scratch(micro.sums_bytes),
            results=Scratch(rows * micro.tile_columns * kind.result_bytes),
        )


class OnPanel(Signature):
    """The arguments of every function that works on one panel of B and a block's rows of A."""

    work: PanelWork
    worker: Worker
    block: Block
    a: Pointer
    a_stride: Integer
    panel: Pointer
    column: Integer  # within the block
    columns: Integer


class FusedTiles(OnPanel, returns=I64):
    """A panel's tiles of full height, whose sums go from registers through the stage. Gives the rows done."""


class Seed(OnPanel):
    """Writes `row_starts`: the values from which each row of one tile starts its sums."""

    row: Integer
    rows: Integer


class Panel(OnPanel):
    """Does the whole panel: its fused tiles, and then its edges."""

    other_tiles: FusedTiles  # for a narrow panel; null if they are not worth compiling
    b_is_small: Integer  # whether B is likely to be in the level 2 cache


class PanelCode:
    """What every function on a panel does with its arguments."""

    def __init__(self, function: OnPanel, micro: Microkernel, kind: StageKind, late_bias: bool = False) -> None:
        self.code = function.code
        self.isa = micro.isa
        self.kind = kind
        self.late_bias = late_bias
        self.arguments = {name: function.arguments[name] for name in OnPanel.parameters}
        self.work = function.work
        self.block = function.block
        self.columns = function.columns
        self.terms, self.out = self.work.terms, self.work.out
        self.column = self.block.column + function.column
        self.corner = self.block.out + function.column * self.out.column_stride
        self.strips = self.columns.parts(micro.strip_columns)
        self.depth = self.terms.k.round_up(micro.depth_unit)
        self.sums_stride, self.results_stride = micro.sums_stride, micro.tile_columns * kind.result_bytes
        self.stage = StageCode(self.isa, kind, self.terms.stage, self.block.first_column + self.column)
        self.rows_differ = (self.terms.needs_row_sums | self.terms.row_zero.stride) != 0

    def start_values(self, seed: Seed, row: Value, rows: Operand) -> Runs:
        """Where a tile's sums start from: one row for all, unless zero points make the rows differ."""
        with self.code.when(self.rows_differ):
            seed(**self.arguments, row=row, rows=rows)
        start = self.rows_differ.select(self.work.row_starts, self.work.start)
        return Runs(start, self.rows_differ.select(self.sums_stride, 0))

    def destination(self, row: Value, width: Operand, masked: bool = False) -> tuple[Value, Runs]:
        """Whether results `width` wide can go straight to `out`, and where they go."""
        direct = ((self.columns == width) | masked) & (self.out.column_stride == self.kind.result_bytes)
        target = direct.select(self.corner + row * self.out.row_stride, self.work.results)
        return direct, Runs(target, direct.select(self.out.row_stride, self.results_stride))

    def _with_bias(self, rows: Sequence[Sequence[Value]], columns: range) -> list[list[Value]]:
        firsts = (self.column + offset for offset in columns[:: self.isa.lanes])
        totals = add_late_bias(self.kind, rows, self.block, self.terms, firsts)
        if needs_check(self.kind):
            refused = refused_columns(self.stage, totals)
            wanted = self.code.constant(I32, columns) < self.columns.to(I32)
            report_if_any(refused & wanted, self.arguments["worker"])
        return totals

    def store(
        self,
        stage: StageCode,
        sums: Sequence[Sequence[Value]],
        row: Value,
        first: int,
        target: Runs,
        masked: bool = False,
    ) -> None:
        """Writes the results for rows of up to four vectors, from the block's `row` and the panel's column `first`."""
        columns = range(first, first + len(sums[0]) * self.isa.lanes)
        sums = self._with_bias(sums, columns) if self.late_bias else sums
        scales = [self.block.row_scale_at(self.terms, row + index) for index in range(len(sums))]
        for index, results in enumerate(stage.apply(sums, columns[:: self.isa.lanes], scales)):
            place = target.start + target.stride * index + first * self.kind.result_bytes
            if masked:
                self.isa.store_first(place, results, self.columns)
            else:
                place.store(results)

    def deliver(self, direct: Value, row: Value, rows: Operand) -> None:
        """Copies results from scratch to `out`, unless they were stored there directly."""
        with self.code.when(~direct):
            corner, results = self.corner + row * self.out.row_stride, Runs(self.work.results, self.results_stride)
            self.out.scatter(corner, results, rows, self.columns, self.kind.result_bytes)


def define_seed(module: Module, micro: Microkernel, kind: StageKind) -> Seed:
    seed = Seed.define(module, "seed")
    code = seed.code
    panel = PanelCode(seed, micro, kind)
    vector = I32 * micro.lanes
    work = panel.work
    block = panel.block
    terms = panel.terms
    offsets = range(0, micro.tile_columns, micro.lanes)
    starts = [(work.start + I32.size * offset).load(vector) for offset in offsets]
    centred = [(work.centred_sums + I32.size * offset).load(vector) for offset in offsets]
    first_zero = block.a_zero(terms, 0)

    def write_rows(b_zeros: Sequence[Value] | None) -> None:
        with code.loop(0, seed.rows) as row:
            values = [code.variable(start) for start in starts]
            with nullcontext() if b_zeros is None else code.when(terms.row_zero.stride != 0):
                difference = block.a_zero(terms, seed.row + row) - first_zero
                for value, sums in zip(values, centred, strict=True):
                    value.set(value - sums * difference)
            if b_zeros is not None:
                row_sum = (work.row_sums + I32.size * (seed.row + row)).load(I32)
                for value, b_zero in zip(values, b_zeros, strict=True):
                    value.set(value - b_zero * row_sum)
            for offset, value in zip(offsets, values, strict=True):
                (work.row_starts + row * panel.sums_stride + I32.size * offset).store(value)

    with code.when(terms.needs_row_sums == 0):  # so the rows differ in their zero points alone, as `Dense`'s do
        write_rows(None)
    with code.when(terms.needs_row_sums != 0):
        write_rows([block.b_zero(terms, panel.column + offset, micro.lanes) for offset in offsets])
    return seed


def _write_fused(
    function: FusedTiles, micro: RegisterTile, kind: StageKind, late_bias: bool, seed: Seed, strips: int, masked: bool
) -> None:
    height, width = micro.height(strips), strips * micro.strip_columns
    panel = PanelCode(function, micro, kind, late_bias)
    prefetch = micro.next_panel_fetcher(function.panel, panel.depth, function.block.rows, strips)
    with function.code.loop(0, function.block.rows - (height - 1), height) as row:
        a = Runs(function.a + row * function.a_stride, function.a_stride)
        sums = micro.multiply(
            panel.start_values(seed, row, height), a, function.panel, panel.depth, height, strips, prefetch
        )
        direct, target = panel.destination(row, width, masked)
        panel.store(panel.stage, sums, row, 0, target, masked)
        panel.deliver(direct, row, height)
    function.code.leave(function.block.rows - function.block.rows % height)


def narrow_tiles(module: Module, micro: RegisterTile, kind: StageKind, late_bias: bool, strips: int) -> None:
    """Fused tiles for a last panel that has fewer columns than the others."""
    seed = define_seed(module, micro, kind)
    _write_fused(FusedTiles.define(module), micro, kind, late_bias, seed, strips, micro.isa.masks_stores)


def _write_start(function: Panel, panel: PanelCode, micro: Microkernel) -> None:
    """Writes the panel's `start` and `centred_sums`."""
    work = panel.work
    block = panel.block
    terms = panel.terms
    width = micro.strip_columns
    with function.code.loop(0, panel.strips) as strip:
        offset = strip * width
        column_sums = micro.column_sums_at(function.panel, strip).load(I32 * width)
        centred = column_sums - block.b_zero(terms, panel.column + offset, width) * terms.k.to(I32)
        bias = 0 if panel.late_bias else block.bias(terms, panel.column + offset, width).to(I32)
        (work.centred_sums + I32.size * offset).store(centred)
        (work.start + I32.size * offset).store(bias - centred * block.a_zero(terms, 0))


def _lone_row(function: Panel, panel: PanelCode, micro: RegisterTile) -> None:
    """One row times a whole panel of a small B, which is too little work to repay calls, scratch or prefetching.

    The terms are added last, so that the multiplies need not wait for them. B's zero point must be 0.
    """
    code = function.code
    block = panel.block
    terms = panel.terms
    lanes = micro.lanes
    first_row, a_zero = code.value(0), block.a_zero(terms, 0)
    offsets = range(0, micro.tile_columns, lanes)
    zeros = micro.start_sums([[code.value(0, I32 * lanes)] * len(offsets)])
    (products,) = micro.accumulate(
        zeros, [first_row], function.a.__add__, function.panel, panel.depth, micro.tile_strips, prefetch=lambda: None
    )
    sums = []
    for offset, raw in zip(offsets, products, strict=True):
        strip, within = divmod(offset, micro.strip_columns)
        column_sums = (micro.column_sums_at(function.panel, strip) + I32.size * within).load(raw.type)
        bias = 0 if panel.late_bias else block.bias(terms, panel.column + offset, lanes).to(I32)
        sums.append(raw + (bias - column_sums * a_zero))
    panel.store(panel.stage, [sums], first_row, 0, Runs(panel.corner, 0))


def _edge_tile(function: Panel, panel: PanelCode, micro: Microkernel, seed: Seed, row: Value) -> None:
    """A tile whose sums go through scratch."""
    code = function.code
    work = panel.work
    rows = (function.block.rows - row).min(micro.tile_rows)
    start = panel.start_values(seed, row, rows)
    work.tiles.multiply(
        micro,
        start=start.start,
        start_stride=start.stride,
        a=function.a + row * function.a_stride,
        a_stride=function.a_stride,
        panel=function.panel,
        depth=panel.depth,
        sums=work.sums,
        rows=rows,
        strips=panel.strips,
    )
    group = min(VECTORS_AT_ONCE * micro.lanes, micro.tile_columns)
    direct, target = panel.destination(row, panel.columns.round_up(group))
    for first in range(0, micro.tile_columns, group):
        with code.when(panel.columns > first):
            offsets = range(first, first + group, micro.lanes)
            stage = HeldStage(micro.isa, panel.kind, panel.terms.stage, panel.stage.column, offsets)
            with code.loop(0, rows) as index:
                line = work.sums + index * panel.sums_stride
                sums = [(line + I32.size * offset).load(I32 * micro.lanes) for offset in offsets]
                panel.store(stage, [sums], row + index, first, Runs(target.start + index * target.stride, 0))
    panel.deliver(direct, row, rows)


def panels(module: Module, micro: Microkernel, kind: StageKind, late_bias: bool) -> None:
    seed, function = define_seed(module, micro, kind), Panel.define(module)
    code = function.code
    panel = PanelCode(function, micro, kind, late_bias)
    rows = function.block.rows
    if isinstance(micro, RegisterTile) and micro.row_group == 1:
        is_whole = (panel.columns == micro.tile_columns) & (panel.out.column_stride == kind.result_bytes)
        with code.when((rows == 1) & is_whole & (function.b_is_small != 0) & (panel.terms.needs_row_sums == 0)):
            _lone_row(function, panel, micro)
            code.leave()
    _write_start(function, panel, micro)
    done = code.variable(0)
    if isinstance(micro, RegisterTile):
        fused = FusedTiles.define(module, f"fused_{micro.tile_rows}x{micro.tile_columns}")
        _write_fused(fused, micro, kind, late_bias, seed, micro.tile_strips, masked=False)
        has_other_tiles = (function.other_tiles.pointer != 0) & (panel.columns < micro.tile_columns)
        with code.when(~has_other_tiles & (panel.strips == micro.tile_strips) & (rows >= micro.tile_rows)):
            done.set(fused(**panel.arguments))
        with code.when(has_other_tiles):
            done.set(function.other_tiles(**panel.arguments))
    with code.loop(done.get(), rows, micro.tile_rows) as row:
        _edge_tile(function, panel, micro, seed, row)
