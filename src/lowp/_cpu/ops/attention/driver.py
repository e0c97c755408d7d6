"""A task's loops. A *row* is one query of one head, and a matrix has all the rows that share a head of keys.

A *band* of rows is multiplied by the keys, weighed, and multiplied by the values. A key outside a row's span never
reaches that row's result, even as 0 times NaN, so the result does not depend on which rows share a band.
"""

from __future__ import annotations

from lowp._cpu.isa.base import Isa
from lowp._cpu.kernels.copy import Matrix, Runs
from lowp._cpu.llvm.ir import F32, I32, I64, Module, Operand, Value
from lowp._cpu.llvm.records import Integer, Pointer, Record, Signature
from lowp._cpu.ops.attention import softmax
from lowp._cpu.ops.blocks import Axis, Grid, Position
from lowp._cpu.ops.matmul import define_multiply, pack
from lowp._cpu.program import Task
from lowp._spec.attention import Zeroed

TILE_HEIGHTS = (6, 4, 3, 2, 1)
BAND_ROWS = 24  # enough to repay bringing each key to the level 1 cache
_SLICE_KEYS = 64  # whose values stay there while a band's tiles pass


def panel_columns(isa: Isa) -> int:
    return isa.lanes * (4 if isa.registers >= 32 else 2)  # these divide the usual sizes of a head


class AttentionAxis(Axis):
    """How far a step along one axis takes each array."""

    query: Integer
    key: Integer
    value: Integer
    bias: Integer
    starts: Integer
    ends: Integer
    out: Integer


class BandRow(Record, mutable=True):
    """What is kept of each row of a band."""

    start: Integer  # the first key that it sees
    end: Integer  # one past the last
    bias: Pointer
    out: Pointer
    peak_or_total: Integer  # holds a float32: the greatest score, until `weigh` puts the weights' sum in its place


class AttentionJob(Record):
    grid: Grid
    heads: AttentionAxis  # among the heads that share their keys
    queries: AttentionAxis
    query: Pointer
    key: Matrix  # transposed: a key is a column
    value: Pointer
    value_stride: Integer
    scale: Pointer
    bias: Pointer
    has_bias: Integer
    starts: Pointer
    ends: Pointer
    out: Pointer
    keys: Integer
    depth: Integer  # of a query and a key
    width: Integer  # of a value
    zeroed: Integer  # a `Zeroed`
    keeps_keys: Integer  # whether a task packs all its keys once, or else each panel as it is needed
    copies_values: Integer
    # Scratch for a task:
    packed_keys: Pointer
    copied_values: Pointer
    # Scratch for a band:
    scores_stride: Integer
    rows: Pointer
    band_queries: Pointer
    scores: Pointer
    sums: Pointer


class AttentionTask(Task):
    job: AttentionJob


class _Mix(Signature):
    """Adds to the sums of some of a band's rows their weights times the values, for the keys from `start` to `end`."""

    job: AttentionJob
    values: Pointer
    values_stride: Integer
    top: Integer
    count: Integer
    start: Integer
    end: Integer


class _PanelMultiplier:
    """Multiplies by a panel of any width."""

    def __init__(self, module: Module, isa: Isa) -> None:
        widths = range(1, panel_columns(isa) // isa.lanes + 1)
        self._lanes = isa.lanes
        self._multiplies = {vectors: define_multiply(module, isa, vectors, TILE_HEIGHTS) for vectors in widths}

    def multiply(self, columns: Value, **operands: Operand) -> None:
        for vectors, multiply in self._multiplies.items():
            with columns.code.when(columns.parts(self._lanes) == vectors):
                multiply(a_column_stride=F32.size, **operands)


def _sums_stride(isa: Isa, job: AttentionJob) -> Value:
    return F32.size * job.width.round_up(isa.lanes)


def _define_mix(module: Module, isa: Isa, panels: _PanelMultiplier) -> _Mix:
    mix = _Mix.define(module, "mix")
    code, job = mix.code, mix.job
    with code.loop(mix.start, mix.end, _SLICE_KEYS) as first, code.loop(0, job.width, panel_columns(isa)) as left:
        panels.multiply(
            (job.width - left).min(panel_columns(isa)),
            a=job.scores + mix.top * job.scores_stride + F32.size * first,
            a_row_stride=job.scores_stride,
            b=mix.values + first * mix.values_stride + F32.size * left,
            b_stride=mix.values_stride,
            out=job.sums + mix.top * _sums_stride(isa, job) + F32.size * left,
            out_stride=_sums_stride(isa, job),
            rows=mix.count,
            depth=(mix.end - first).min(_SLICE_KEYS),
            resumes=1,
        )
    return mix


def _move_floats(isa: Isa, target: Value, source: Value, count: Value, factor: Value | None = None) -> None:
    code, whole = count.code, count & -isa.lanes
    for start, stop, unit in (0, whole, F32 * isa.lanes), (whole, count, F32):
        with code.loop(F32.size * start, F32.size * stop, unit.size) as offset:
            values = (source + offset).load(unit)
            (target + offset).store(values if factor is None else values * factor)


def _clear_sums(isa: Isa, job: AttentionJob, top: Operand, count: Operand) -> None:
    code, stride = job.pointer.code, _sums_stride(isa, job)
    with code.loop(stride * top, stride * (top + count), isa.vector_bytes) as offset:
        (job.sums + offset).store(code.value(0, F32 * isa.lanes))


def _panel_of_keys(isa: Isa, job: AttentionJob, left: Value) -> Runs:
    columns = (job.keys - left).min(panel_columns(isa)).round_up(isa.lanes)
    return Runs(job.packed_keys + job.keeps_keys * F32.size * job.depth * left, F32.size * columns)


def _pack_keys(isa: Isa, job: AttentionJob, keys: Value, left: Value) -> None:
    columns = (job.keys - left).min(panel_columns(isa))
    pack(isa, job.key, _panel_of_keys(isa, job, left), keys + left * job.key.column_stride, job.depth, columns)


class _Band:
    """The code for one band of rows.

    Making it gathers the band's queries, and finds the span of keys that any row sees and the span that all do.
    """

    def __init__(self, isa: Isa, job: AttentionJob, at: Position, top: Value) -> None:
        self._isa = isa
        self._job = job
        self._code = top.code
        code, self._count = top.code, (at.row + at.rows - top).min(BAND_ROWS)
        self._any_start, self._any_end = code.variable(job.keys), code.variable(0)
        self._all_start, self._all_end = code.variable(0), code.variable(job.keys)
        query, head = code.variable(top // job.heads.length), code.variable(top % job.heads.length)

        def place(name: str) -> Value:
            corner = getattr(job, name) + at.offsets[name]
            return corner + query * getattr(job.queries, name) + head * getattr(job.heads, name)

        with code.loop(0, self._count) as number:
            start = place("starts").load(I32).to(I64).clip(0, job.keys)
            end = place("ends").load(I32).to(I64).clip(start, job.keys)
            BandRow.at(job.rows, number).set(start=start, end=end, bias=place("bias"), out=place("out"))
            self._any_start.set(self._any_start.min(start))
            self._any_end.set(self._any_end.max(end))
            self._all_start.set(self._all_start.max(start))
            self._all_end.set(self._all_end.min(end))
            _move_floats(isa, job.band_queries + F32.size * job.depth * number, place("query"), job.depth)
            wraps = head + 1 == job.heads.length
            query.set(query + wraps.to(I64, signed=False))
            head.set(wraps.select(0, head + 1))

    def score(self, panels: _PanelMultiplier, keys: Value) -> None:
        """Multiplies the queries by every key that any row sees."""
        isa = self._isa
        job = self._job
        code = self._code
        width = panel_columns(self._isa)
        with code.loop(self._any_start & -width, self._any_end.get(), width) as left:
            with code.when(job.keeps_keys == 0):
                _pack_keys(isa, job, keys, left)
            panel = _panel_of_keys(isa, job, left)
            panels.multiply(
                (self._any_end - left).min(width),
                a=job.band_queries,
                a_row_stride=F32.size * job.depth,
                b=panel.start,
                b_stride=panel.stride,
                out=job.scores + F32.size * left,
                out_stride=job.scores_stride,
                rows=self._count,
                depth=job.depth,
                resumes=0,
            )

    def weigh(self) -> None:
        """Softmax, but for its division. Each pass takes all the rows, so that the CPU can overlap short ones."""
        isa = self._isa
        job = self._job
        code = self._code
        for branch, has_bias in zip(code.either(job.has_bias != 0), (True, False), strict=True):
            with branch, code.loop(0, self._count) as number:
                row, scores = BandRow.at(job.rows, number), job.scores + number * job.scores_stride
                bias = row.bias if has_bias else None
                peak = softmax.to_scores(isa, scores, row.start, row.end, job.scale.load(F32), bias)
                row.address("peak_or_total").store(peak)
        with code.loop(0, self._count) as number:
            row, scores = BandRow.at(job.rows, number), job.scores + number * job.scores_stride
            place = row.address("peak_or_total")
            place.store(softmax.to_weights(isa, scores, row.start, row.end, place.load(F32)))

    def mix(self, mix: _Mix, values: Runs) -> None:
        """Multiplies the weights by the values, in order of key.

        The keys that all rows see are taken for all rows at once. Those before and after go a row at a time.
        """
        job, code = self._job, self._code
        shared_start, shared_end = self._all_start.get(), self._all_end.max(self._all_start)
        operands = {"job": job, "values": values.start, "values_stride": values.stride}
        _clear_sums(self._isa, job, 0, self._count)
        with code.when(self._any_start < shared_start), code.loop(0, self._count) as number:
            row = BandRow.at(job.rows, number)
            mix(**operands, top=number, count=1, start=row.start, end=row.end.min(shared_start))
        mix(**operands, top=0, count=self._count, start=shared_start, end=shared_end)
        with code.when(shared_end < self._any_end), code.loop(0, self._count) as number:
            mix(**operands, top=number, count=1, start=shared_end, end=BandRow.at(job.rows, number).end)

    def write_out(self) -> None:
        """Divides each row's sums by the sum of its weights, or writes zeros for a row that has no result."""
        isa = self._isa
        job = self._job
        code = self._code
        with code.loop(0, self._count) as number:
            row = BandRow.at(job.rows, number)
            total = code.variable(row.address("peak_or_total").load(F32))
            is_masked = (job.zeroed >= Zeroed.MASKED) & (total == 0)
            is_undefined = (job.zeroed >= Zeroed.UNDEFINED) & (total != total)
            with code.when((row.start == row.end) | is_masked | is_undefined):
                _clear_sums(isa, job, number, 1)
                total.set(1)
            sums = job.sums + number * _sums_stride(isa, job)
            _move_floats(isa, row.out, sums, job.width, factor=code.value(1, F32) / total)


def _values(isa: Isa, job: AttentionJob, first: Value) -> Runs:
    """A matrix's values, in rows of whole vectors."""
    code = first.code
    copies = job.copies_values != 0
    stride = _sums_stride(isa, job)
    with code.when(copies):
        # Lanes past a row's end are cleared, since what was there might be subnormal, and slow to multiply.
        with code.when(job.width % isa.lanes != 0), code.loop(0, job.keys) as key:
            (job.copied_values + (key + 1) * stride + -isa.vector_bytes).store(code.value(0, F32 * isa.lanes))
        source, length = Runs(first, job.value_stride), F32.size * job.width
        job.key.copy.runs(Runs(job.copied_values, stride), source, count=job.keys, length=length)
    return Runs(copies.select(job.copied_values, first), copies.select(stride, job.value_stride))


def attention(module: Module, isa: Isa) -> None:
    panels = _PanelMultiplier(module, isa)
    mix = _define_mix(module, isa, panels)
    task = AttentionTask.define(module)
    code, job = task.code, task.job
    at = Position(job.grid, AttentionAxis, task.index)
    keys, values = job.key.data + at.offsets["key"], _values(isa, job, job.value + at.offsets["value"])
    with code.when(job.keeps_keys != 0), code.loop(0, job.keys, panel_columns(isa)) as left:
        _pack_keys(isa, job, keys, left)
    with code.loop(at.row, at.row + at.rows, BAND_ROWS) as top:
        band = _Band(isa, job, at, top)
        band.score(panels, keys)
        band.weigh()
        band.mix(mix, values)
        band.write_out()
