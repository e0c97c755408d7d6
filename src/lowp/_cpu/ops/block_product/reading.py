"""Generated code's walk down a panel, and its view of each run there: a byte for each code, and float32 scales."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce

from lowp._cpu.isa.base import Isa
from lowp._cpu.llvm.ir import F32, I8, I32, Value
from lowp._cpu.llvm.records import Integer, Pointer, Signature
from lowp._cpu.ops.block_product.panels import Format, panel_columns, tile_shape
from lowp._cpu.sizes import CACHE_LINE
from lowp._spec.blocks import QUAD, Field, fields

_PREFETCH_VECTORS = 64  # how far ahead; swept on Zen 3 and Zen 5
SCALE, OFFSET = range(2)  # the numbers of the two float *terms* that a segment can have


class DownPanel(Signature):
    """Works down `runs` of a panel, from the start of a group."""

    weights: Pointer
    runs: Integer
    group_runs: Integer
    table: Pointer


class Header:
    """A group's scales and offsets. With `keeps`, they are loaded now and once, for a tile with registers to spare."""

    def __init__(self, isa: Isa, form: Format, start: Value, keeps: bool) -> None:
        self._isa = isa
        self._size = form.group_bytes
        self._start = start
        wanted = itertools.product(range(form.terms), range(tile_shape(isa).strips)) if keeps else ()
        self._kept = {key: self._load(*key) for key in wanted}

    def _load(self, term: int, strip: int) -> Value:
        column = term * panel_columns(self._isa) + strip * self._isa.lanes
        return self._isa.load_floats(self._start + column * self._size, self._size)

    def term(self, term: int, strip: int) -> Value:
        return self._kept[term, strip] if self._kept else self._load(term, strip)


class PanelRun:
    """One run of a panel, and the `header` of its group."""

    def __init__(self, isa: Isa, form: Format, start: Value, header: Header, table: Value) -> None:
        self._isa = isa
        self._form = form
        self._start = start
        self._header = header
        self._table = table
        self._columns = panel_columns(isa)

    def prefetch(self) -> None:
        for line in range(0, self._columns * self._form.run_bytes, CACHE_LINE):
            (self._start + (_PREFETCH_VECTORS * self._isa.vector_bytes + line)).prefetch()

    def forget(self) -> None:
        """Makes later reads load their words again. Keeping them would take registers from the sums."""
        self._start = self._start.opaque()

    def word(self, index: int, strip: int) -> Value:
        at = self._columns * (self._form.codes_at + QUAD * index) + strip * self._isa.vector_bytes
        return (self._start + at).load(I8 * self._isa.vector_bytes)

    def codes(self, quad: int, strip: int) -> Value:
        """Four neighbouring codes in each lane."""
        stored = reduce(operator.or_, [self._field(field, strip) for field in fields(self._form.bits, quad)])
        return self._isa.look_up_nibbles(self._table, stored) if self._form.has_table else stored

    def _field(self, field: Field, strip: int) -> Value:
        """The bits of each code that one stored word holds, moved to their place in the code."""
        word, down = self.word(field.word, strip), field.shift - field.place
        if field.width == 8:
            return word
        # x86 cannot shift bytes. What a wider shift brings in from a neighbour is masked off.
        element, repeat = (I8, 1) if self._isa.shifts_bytes else (I32, 0x01010101)
        lanes = word.view(element)
        moved = lanes.shift_in_zeros(down) if down >= 0 else lanes << -down
        return (moved & ((2**field.width - 1) << field.place) * repeat).view(I8)

    def term(self, term: int, segment: int, strip: int) -> Value:
        """A segment's `SCALE` or `OFFSET` as float32: its group's, its own, or the product of the two."""
        form = self._form
        lanes = self._isa.lanes
        size = self._form.segment_bytes
        if not size:
            return self._header.term(term, strip)
        place = self._start + size * ((segment * form.terms + term) * self._columns + strip * lanes)
        if not form.group_bytes:
            return self._isa.load_floats(place, size)
        return self._header.term(term, strip) * place.load(I8 * lanes).to(I32).to(F32)


@contextmanager
def each_run(isa: Isa, form: Format, panel: DownPanel, keeps_headers: bool) -> Iterator[PanelRun]:
    """A loop over the runs."""
    code = panel.code
    columns = panel_columns(isa)
    place = code.variable(panel.weights)
    if not form.group_bytes:
        with code.loop(0, panel.runs):
            yield PanelRun(isa, form, place.get(), Header(isa, form, panel.weights, keeps=False), panel.table)
            place.set(place + columns * form.run_bytes)
        return
    with code.loop(0, panel.runs, panel.group_runs) as first:
        header = Header(isa, form, place.get(), keeps_headers)
        place.set(place + columns * form.header_bytes)
        with code.loop(0, (panel.runs - first).min(panel.group_runs)):
            yield PanelRun(isa, form, place.get(), header, panel.table)
            place.set(place + columns * form.run_bytes)
