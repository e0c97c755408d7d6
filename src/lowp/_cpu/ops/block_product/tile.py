"""The tile, which adds some rows times a panel to their totals, and the unpacker.

Where many tiles read the same weights, the unpacker decodes them once, so that each tile need not.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from lowp._cpu.isa.base import Isa
from lowp._cpu.llvm.ir import F32, I8, I32, Module, Value
from lowp._cpu.llvm.records import Pointer
from lowp._cpu.ops.block_product.dots import Quads, Sum, new_sum
from lowp._cpu.ops.block_product.panels import Format, panel_columns, tile_shape
from lowp._cpu.ops.block_product.reading import OFFSET, SCALE, DownPanel, PanelRun, each_run
from lowp._cpu.ops.block_product.rounding import RoundedRun
from lowp._spec.blocks import QUAD, RUN

_MOST_ROWS_TO_SHIFT_SUMS = 2  # past this, one shift of the codes for all rows costs no more
_LEAST_LANES_TO_KEEP_WORDS = 16  # a lone row on vectors this wide has registers left for the weights' words
_SPARE_REGISTERS = 8  # beside the sums and totals; a guess
_NIBBLE, _HIGH_NIBBLES = 4, 0xF0F0F0F0


class Tile(DownPanel):
    x: Pointer
    totals: Pointer  # float32 rows, as wide as the panel


class Unpack(DownPanel):
    target: Pointer


def _add_quad(sums: list[list[Sum]], x: Sequence[Quads], quad: int, codes: Sequence[Value]) -> None:
    for row, row_sums in zip(x, sums, strict=True):
        activations = row[quad]
        for total, strip in zip(row_sums, codes, strict=True):
            total.add(strip, activations)


def _segment_sums(isa: Isa, form: Format, run: PanelRun, rows: Sequence[RoundedRun], segment: int) -> list[list[Sum]]:
    """Each row's sums, for each strip."""
    strips = range(tile_shape(isa).strips)
    count = form.segment // QUAD
    x = [Quads(isa, row.codes) for row in rows]
    sums = [[new_sum(isa, form, row.start(segment)) for _ in strips] for row in rows]
    quads = range(segment * count, (segment + 1) * count)
    are_nibbles = form.bits == _NIBBLE and not form.has_table and form.segment == RUN
    if are_nibbles and isa.byte_multiply == "quads" and len(rows) <= _MOST_ROWS_TO_SHIFT_SUMS:
        # High nibbles are multiplied where they lie, so their sums are 16 times too large until one shift.
        quads, high_quads = quads[: count // 2], quads[count // 2 :]
        for total in itertools.chain(*sums):
            total.wide <<= _NIBBLE
        for word, quad in enumerate(high_quads):
            _add_quad(sums, x, quad, [(run.word(word, strip).view(I32) & _HIGH_NIBBLES).view(I8) for strip in strips])
        for total in itertools.chain(*sums):
            total.wide >>= _NIBBLE
    for quad in quads:
        if len(rows) > 1 or isa.lanes < _LEAST_LANES_TO_KEEP_WORDS:
            run.forget()
        _add_quad(sums, x, quad, [run.codes(quad, strip) for strip in strips])
    return sums


def _add_segment(
    isa: Isa, form: Format, run: PanelRun, rows: Sequence[RoundedRun], segment: int, totals: Value
) -> None:
    """Scales one segment's integer sums and adds them to `totals`, in the float steps that docs/blocks.md promises."""
    sums, strips = _segment_sums(isa, form, run, rows, segment), range(tile_shape(isa).strips)
    scaled = []
    for strip in strips:
        scale = run.term(SCALE, segment, strip)
        scaled.append([row[strip].finish().to(F32) * scale for row in sums])
    offsets = [run.term(OFFSET, segment, strip) for strip in strips if form.has_offsets]
    for index, row in enumerate(rows):
        step, x_total = (place.load(F32).splat(isa.lanes) for place in (row.step, row.total(segment)))
        for strip in strips:
            place = totals + (index * len(strips) + strip) * isa.vector_bytes
            total = isa.fma(scaled[strip][index], step, place.load(step.type))
            place.store(isa.fma(offsets[strip], x_total, total) if offsets else total)


def block_tile(module: Module, isa: Isa, form: Format, height: int, prefetches: bool) -> None:
    tile = Tile.define(module)
    code = tile.code
    strips = tile_shape(isa).strips
    vector = F32 * isa.lanes
    count = height * strips
    in_registers = 2 * count + _SPARE_REGISTERS <= isa.registers
    totals = code.stack(count * vector.size) if in_registers else tile.totals  # LLVM gives a stack slot a register

    def copy_totals(target: Value, source: Value) -> None:
        for offset in range(0, count * vector.size, vector.size) if in_registers else ():
            (target + offset).store((source + offset).load(vector))

    copy_totals(totals, tile.totals)
    rounded, run_bytes = code.variable(tile.x), RoundedRun.size(form.segment)
    with each_run(isa, form, tile, keeps_headers=in_registers) as run:
        if prefetches:
            run.prefetch()
        x = [RoundedRun(rounded + row * run_bytes) for row in range(height)]
        for segment in range(form.segments):
            _add_segment(isa, form, run, x, segment, totals)
        rounded.set(rounded + height * run_bytes)
    copy_totals(tile.totals, totals)


def block_unpacker(module: Module, isa: Isa, form: Format) -> None:
    """Writes the runs in the format `form.unpacked()`."""
    unpack = Unpack.define(module)
    target, strips = unpack.code.variable(unpack.target), range(tile_shape(isa).strips)
    with each_run(isa, form, unpack, keeps_headers=True) as run:
        run.prefetch()
        for index, (part, term, strip) in enumerate(itertools.product(range(form.segments), range(form.terms), strips)):
            (target + index * isa.vector_bytes).store(run.term(term, part, strip))
        codes = target + panel_columns(isa) * form.unpacked().codes_at
        for quad in range(RUN // QUAD):
            for strip in strips:
                (codes + (quad * len(strips) + strip) * isa.vector_bytes).store(run.codes(quad, strip))
        target.set(target + panel_columns(isa) * form.unpacked().run_bytes)
