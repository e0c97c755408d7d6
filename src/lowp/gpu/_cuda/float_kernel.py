"""A float32 product, with the structure of the WGSL kernels. Tensor cores would round the operands to TF32.

A's rows have `depth` floats. B has `depth` rows of `n`, as the result's rows have. Both are multiples of 4.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lowp.gpu._cuda.frame import AlphaBeta, Frame
from lowp.gpu._cuda.ptx import PtxModule, Register, Writer
from lowp.gpu._tiles import LANES_ACROSS, QUAD_BYTES, FewRows, Tile, Tiled

Quad = list[Register]


class _Operands:
    """The addresses of A and B, for one block."""

    def __init__(self, w: Writer, frame: Frame) -> None:
        self._w, self._frame = w, frame
        self.depth = w.parameter("depth")
        self.b_pitch = w("shl.b32", frame.n, 2)
        self._a_pitch = w("shl.b32", self.depth, 2)
        self._a = w("mad.wide.u32", frame.first_row("a"), self._a_pitch, w.parameter("a", "u64"))
        self._b = w("mad.wide.u32", frame.first_row("b"), self.b_pitch, w.parameter("b", "u64"))

    def a_at(self, row: Register, step: Register) -> Register:
        w, frame = self._w, self._frame
        return w("mad.wide.u32", step, 4, w("mad.wide.u32", frame.clamped(row, frame.m), self._a_pitch, self._a))

    def b_at(self, step: Register, column: Register) -> Register:
        w = self._w
        inside = w("min.u32", column, w("sub.u32", self._frame.n, 4))
        return w("mad.wide.u32", inside, 4, w("mad.wide.u32", step, self.b_pitch, self._b))


def _multiply_add(w: Writer, sums: Quad, value: Register, weights: Quad) -> None:
    for total, weight in zip(sums, weights, strict=True):
        w.do("fma.rn.f32", total, value, weight, total)


def _storer(w: Writer, frame: Frame, *, with_c: bool) -> Callable[[Quad, Register, Register], None]:
    scaling = AlphaBeta(w, frame, "f32" if with_c else None)
    pitch = w("shl.b32", frame.n, 2)
    out = w("mad.wide.u32", frame.first_row("out"), pitch, w.parameter("out", "u64"))

    def store(sums: Quad, row: Register, column: Register) -> None:
        inside = w("and.pred", w("setp.lt.u32", row, frame.m), w("setp.lt.u32", column, frame.n))
        target = w("mad.wide.u32", column, 4, w("mad.wide.u32", row, pitch, out))
        w.do("st.global.v4.b32", f"[{target}]", scaling(sums, row, column), when=inside)

    return store


class _Fetcher:
    """Quads that a thread fetches from the same steps of each slice, and holds until the last slice is done with."""

    def __init__(self, w: Writer, step: Register, sources: Sequence[Register], stride: Register | int) -> None:
        self._w = w
        self._step = step
        self._sources = sources
        self._stride = stride
        self.quads = [w.zeros(4) for _ in sources]

    def fetch(self, remaining: Register) -> None:
        """Depth past the end is zeros. `remaining` counts steps from the slice's start, and may be negative."""
        w = self._w
        wanted = w("setp.lt.s32", self._step, remaining)
        for quad, source in zip(self.quads, self._sources, strict=True):
            for word in quad:
                w.do("mov.b32", word, 0)
            w.do("ld.global.v4.b32", quad, f"[{source}]", when=wanted)
            w.do("add.u64", source, source, self._stride)


def _multiply_slice(w: Writer, tile: Tiled, sums: list[list[Quad]], a_at: Register, b_at: Register) -> None:
    def load(base: Register, quad: int) -> Quad:
        return w.load_quad("shared", f"[{base}+{QUAD_BYTES * quad}]")

    for q in range(tile.quads_deep):
        if not tile.transposed:
            rows = [load(a_at, q * tile.a_pitch + i * tile.threads_down) for i in range(tile.own_rows)]
        for step in range(4):
            if tile.transposed:
                first = q * tile.a_pitch + step * tile.rows // 4
                values = [x for i in range(tile.own_rows // 4) for x in load(a_at, first + i * tile.threads_down)]
            else:
                values = [row[step] for row in rows]
            first = (4 * q + step) * tile.quads_across
            weights = [load(b_at, first + j * tile.threads_across) for j in range(tile.own_columns // 4)]
            for line, value in zip(sums, values, strict=True):
                for quad, weight in zip(line, weights, strict=True):
                    _multiply_add(w, quad, value, weight)


def _tiled(w: Writer, frame: Frame, tile: Tiled, *, with_c: bool) -> None:
    operands, thread = _Operands(w, frame), frame.thread
    a_slice = w("mov.u32", "shared")
    b_slice = w("add.u32", a_slice, QUAD_BYTES * tile.a_quads)

    copies: list[_Fetcher] = []
    kept: list[tuple[str, Quad]] = []  # where each fetched quad goes in shared memory
    for index in range(tile.a_copies):
        own = w("add.u32", thread, index * tile.threads)
        line, quad = w("div.u32", own, tile.quads_deep), w("rem.u32", own, tile.quads_deep)
        step, top = w("shl.b32", quad, 2), w("mad.lo.u32", line, tile.rows_together, frame.top)
        sources = [operands.a_at(w("add.u32", top, row), step) for row in range(tile.rows_together)]
        copies.append(_Fetcher(w, step, sources, 4 * tile.steps))
        target = w("mad.lo.u32", w("mad.lo.u32", quad, tile.a_pitch, line), QUAD_BYTES, a_slice)
        quads = [list(words) for words in zip(*copies[-1].quads, strict=True)] if tile.transposed else copies[-1].quads
        kept += [(f"[{target}+{QUAD_BYTES * i * tile.rows // 4}]", words) for i, words in enumerate(quads)]
    b_stride = w("mul.wide.u32", operands.b_pitch, tile.steps)
    for index in range(tile.b_copies):
        own = w("add.u32", thread, index * tile.threads)
        step = w("div.u32", own, tile.quads_across)
        column = w("mad.lo.u32", w("rem.u32", own, tile.quads_across), 4, frame.left)
        copies.append(_Fetcher(w, step, [operands.b_at(step, column)], b_stride))
        kept.append((f"[{w('mad.lo.u32', own, QUAD_BYTES, b_slice)}]", copies[-1].quads[0]))

    band = w("div.u32", thread, LANES_ACROSS * tile.threads_down)
    x = w("mad.lo.u32", band, LANES_ACROSS, w("rem.u32", thread, LANES_ACROSS))
    y = w("rem.u32", w("div.u32", thread, LANES_ACROSS), tile.threads_down)
    a_at, b_at = w("mad.lo.u32", y, QUAD_BYTES, a_slice), w("mad.lo.u32", x, QUAD_BYTES, b_slice)
    sums = [[w.zeros(4) for _ in range(tile.own_columns // 4)] for _ in range(tile.own_rows)]
    remaining = w("mov.b32", operands.depth)

    for copy in copies:
        copy.fetch(remaining)
    w.label("LOOP")
    for target, words in kept:
        w.do("st.shared.v4.b32", target, words)
    # The assembler would move these loads below the multiplies, where nothing hides their wait. It cannot move them
    # past a barrier, so long as they are not marked `.nc`.
    w.do("sub.s32", remaining, remaining, tile.steps)
    for copy in copies:
        copy.fetch(remaining)
    w.do("bar.sync", 0)
    _multiply_slice(w, tile, sums, a_at, b_at)
    w.do("bar.sync", 0)
    w.do("bra", "LOOP", when=w("setp.gt.s32", remaining, 0))

    store = _storer(w, frame, with_c=with_c)
    top, left = w("mad.lo.u32", y, tile.rows_together, frame.top), w("mad.lo.u32", x, 4, frame.left)
    for i, line_sums in enumerate(sums):
        for j, quad_sums in enumerate(line_sums):
            store(quad_sums, w("add.u32", top, tile.own_row(i)), w("add.u32", left, 4 * j * tile.threads_across))


def _few_rows(w: Writer, frame: Frame, tile: FewRows, *, with_c: bool) -> None:
    operands, thread = _Operands(w, frame), frame.thread
    column = w("mad.lo.u32", w("rem.u32", thread, tile.threads_across), 4, frame.left)
    step = w("shl.b32", w("div.u32", thread, tile.threads_across), 2)
    rows = [w("add.u32", frame.top, i) for i in range(tile.rows)]
    steps = 4 * tile.threads_down  # in one turn of the loop
    a = _Fetcher(w, step, [operands.a_at(row, step) for row in rows], 4 * steps)
    b_sources = [operands.b_at(w("add.u32", step, i), column) for i in range(4)]
    b = _Fetcher(w, step, b_sources, w("mul.wide.u32", operands.b_pitch, steps))
    sums = [w.zeros(4) for _ in rows]
    remaining = w("mov.b32", operands.depth)

    w.label("LOOP")
    b.fetch(remaining)
    a.fetch(remaining)
    for quad, values in zip(sums, a.quads, strict=True):
        for value, weights in zip(values, b.quads, strict=True):
            _multiply_add(w, quad, value, weights)
    w.do("sub.s32", remaining, remaining, steps)
    w.do("bra", "LOOP", when=w("setp.gt.s32", remaining, 0))

    own = w("mad.lo.u32", thread, QUAD_BYTES, w("mov.u32", "shared"))
    for half in tile.halves:  # the upper half of the threads that are left hand their sums to the lower
        takes = w("setp.lt.u32", thread, half)
        gives = w("and.pred", w("setp.ge.u32", thread, half), w("setp.lt.u32", thread, 2 * half))
        for i, quad in enumerate(sums):
            w.do("st.shared.v4.b32", f"[{own}+{QUAD_BYTES * i * tile.threads}]", quad, when=gives)
        w.do("bar.sync", 0)
        for i, quad in enumerate(sums):
            others = w.load_quad("shared", f"[{own}+{QUAD_BYTES * (i * tile.threads + half)}]", takes)
            for total, other in zip(quad, others, strict=True):
                w.do("add.rn.f32", total, total, other)

    w.do("ret", when=w("setp.ge.u32", thread, tile.threads_across))
    store = _storer(w, frame, with_c=with_c)
    for quad, row in zip(sums, rows, strict=True):
        store(quad, row, column)


@dataclass(frozen=True)
class FloatKernel:
    tile: Tile
    with_c: bool

    def write(self) -> PtxModule:
        w, tile = Writer(), self.tile
        frame = Frame(w, tile.rows, tile.columns)
        if isinstance(tile, Tiled):
            _tiled(w, frame, tile, with_c=self.with_c)
        else:
            _few_rows(w, frame, tile, with_c=self.with_c)
        return w.module(tile.threads, tile.shared_bytes)
