"""The generator of row kernels.

A kernel makes one or more passes along each row, or down each column, as `Passes` orders them. Nodes that *stream* are
computed inside a pass, a vector at a time. The others are computed between passes, and *held* in registers.
"""

from __future__ import annotations

from collections.abc import Iterator

from lowp._cpu.isa.base import Isa, look_up_each
from lowp._cpu.llvm.ir import BOOL, F32, I8, I64, PTR, Module, Operand, Type, Value, Variable
from lowp._cpu.llvm.records import WORD, Integer, Pointer, Record
from lowp._cpu.ops.blocks import Axis, Grid, Position
from lowp._cpu.ops.pace import Pace
from lowp._cpu.ops.rows.columns import Columns
from lowp._cpu.ops.rows.expression import LANES, NEXT, REDUCTIONS, SAME, STRIDED, Expression, Passes
from lowp._cpu.ops.rows.primitives import Primitives, element, neutral
from lowp._cpu.program import Task

_VECTORS_AT_ONCE = 4  # a guess: enough to hide latency, with few spills
_COLUMNS, _ROWS, _FIRST_BATCH_AXIS = range(3)


class Start(Record):
    data: Pointer


class Word(Record):
    value: Integer


class RowsJob(Record):
    grid: Grid
    starts: Pointer  # of each operand, then of scratch for each node that is kept, then for `lane_sums`
    axes: Pointer  # for the columns, the rows and each batch axis: its length, then each operand's stride
    axis_count: Integer
    constants: Pointer


class RowsTask(Task):
    job: RowsJob


def in_memory(dtype: str) -> Type:
    return I8 if dtype == "bool" else element(dtype)


def widest(isa: Isa, expression: Expression) -> int:
    """The most columns at once. Work that is done lane by lane gains nothing from more than a few."""
    goes_by_lane = any(access.next_column == STRIDED for access in expression.operands) or any(
        (primitive == "look_up" and in_memory(dtype) != I8) or (primitive == "divide" and dtype != "float32")
        for primitive, dtype, *_ in expression.nodes
    )
    return LANES if goes_by_lane else max(LANES, _VECTORS_AT_ONCE * isa.lanes)


def lane_sums(expression: Expression) -> list[int]:
    """The sums of floats down columns, whose running results are too many for registers."""
    return [i for i, node in enumerate(expression.nodes) if expression.across and node[:2] == ("sum", "float32")]


def _repeated(vector: Value, lanes: int) -> Value:
    return vector if vector.type.lanes == lanes else vector.shuffle([i % vector.type.lanes for i in range(lanes)])


class KernelCode:
    """Writes one task's code. A value that is the same in all columns is held in every lane of one vector."""

    def __init__(self, task: RowsTask, at: Position, isa: Isa, expression: Expression, polls: bool) -> None:
        self.code = task.code
        self.isa = isa
        self.expression = expression
        job = task.job
        self.nodes = expression.nodes
        self.passes = Passes(expression)
        self.width = widest(isa, expression)
        self.at, self.constants = at, job.constants
        self.pace = Pace(task, polls)
        count = len(expression.operands)

        def word(axis: Operand, index: int) -> Value:
            """An axis's length at index 0, and then each operand's stride along it."""
            return (job.axes + WORD * ((count + 1) * axis + index)).load(I64)

        def start(index: int) -> Value:
            return (job.starts + Start.size * index).load(PTR)

        matrices, matrix = [self.code.variable(start(i)) for i in range(count)], self.code.variable(self.at.matrix)
        with self.code.loop(_FIRST_BATCH_AXIS, job.axis_count) as axis:
            place = matrix % word(axis, 0)
            matrix.set(matrix // word(axis, 0))
            for operand, corner in enumerate(matrices):
                corner.set(corner + place * word(axis, 1 + operand))
        self.matrices = [corner.get() for corner in matrices]
        self.height = word(_ROWS, 0)
        self.row_strides = [word(_ROWS, 1 + operand) for operand in range(count)]
        self.column_strides = [word(_COLUMNS, 1 + operand) for operand in range(count)]
        scratch = [*self.passes.kept, *lane_sums(expression)]
        self.scratch = {node: start(count + number) for number, node in enumerate(scratch)}
        self.held: dict[int, Value] = {}  # the nodes that do not stream
        self.one_vector = Columns(isa, self.at.column, isa.lanes)

    # Memory

    def _row_start(self, operand: int, row: Value) -> Value:
        corner = self.matrices[operand]
        return corner + row * self.row_strides[operand] if self.expression.operands[operand].moves_by_row else corner

    def _load(self, operand: int, kind: Type, row: Value, columns: Columns) -> Value:
        start, next_column = self._row_start(operand, row), self.expression.operands[operand].next_column
        if next_column == SAME:
            return start.load(kind).splat(columns.lanes)
        if next_column == NEXT:
            return columns.load(start, kind)
        return columns.gather(start, self.column_strides[operand], kind)

    def _store(self, operand: int, values: Value, row: Value, columns: Columns) -> None:
        start, next_column = self._row_start(operand, row), self.expression.operands[operand].next_column
        values = values.to(I8, signed=False) if values.type * 0 == BOOL else values
        if next_column == SAME:
            start.store(values[0])
        elif next_column == NEXT:
            columns.store(start, values)
        else:
            columns.scatter(start, self.column_strides[operand], values)

    def _kept_at(self, index: int, row: Value, columns: Columns) -> Value:
        place = row * self.width if self.expression.across else columns.first
        return self.scratch[index] + place * in_memory(self.nodes[index].dtype).size

    # Values

    def _value(self, index: int, known: dict[int, Value], row: Value, columns: Columns) -> Value:
        """The value of a node that has been computed, or is in memory. `known` has those of this step of the pass."""
        if index in known or index in self.held:
            return _repeated(known[index] if index in known else self.held[index], columns.lanes)
        primitive, dtype, _, slot = self.nodes[index]
        if primitive == "constant":  # loaded at each use, so that it is never spilled
            values = (self.constants + slot).load(in_memory(dtype), constant=True).splat(columns.lanes)
        elif primitive == "load":
            values = self._load(slot, in_memory(dtype), row, columns)
        else:
            values = self._kept_at(index, row, columns).load(in_memory(dtype) * columns.lanes)
        known[index] = values != 0 if dtype == "bool" else values
        return known[index]

    def _compute(self, index: int, known: dict[int, Value], row: Value, columns: Columns) -> Value:
        primitive, dtype, inputs, slot = self.nodes[index]
        if not inputs:
            return self._value(index, known, row, columns)
        operands = [self._value(source, known, row, columns) for source in inputs]
        if primitive != "look_up":
            return Primitives(self.isa, self.nodes[inputs[-1]].dtype).apply(primitive, operands, dtype)
        if in_memory(dtype) == I8 and columns.lanes >= LANES:
            entries = self.isa.look_up_bytes(self.constants + slot, operands[0])
        else:
            entries = look_up_each(self.constants + slot, operands[0], in_memory(dtype))
        return entries != 0 if dtype == "bool" else entries

    def _hold(self, wanted: list[int], row: Value, columns: Columns) -> None:
        for index in wanted:
            if self.nodes[index].primitive not in ("constant", *REDUCTIONS):
                self.held.pop(index, None)
                self.held[index] = self._compute(index, {}, row, columns)

    def _before_pass(self, turn: int, row: Value, columns: Columns) -> None:
        """Computes the held nodes that the passes so far have made ready, and stores those that are results."""
        passes = self.passes
        due = [i for i in range(len(self.nodes)) if passes.turn[i] == turn and not passes.streams[i]]
        self._hold([index for index in due if passes.varies[index]], row, columns)
        for index, operand in self.expression.stores:
            if index in due and not passes.moving[operand]:
                self._store(operand, self._value(index, {}, row, columns), row, columns)

    def _reductions(self, turn: int) -> list[int]:
        """The nodes that this pass reduces. Their results are ready for the next."""
        reducing = (index for index, node in enumerate(self.nodes) if node.primitive in REDUCTIONS)
        return [index for index in reducing if self.passes.turn[index] == turn + 1]

    def _streamed_stores(self, turn: int) -> list[tuple[int, int]]:
        passes = self.passes
        stores = (store for store in self.expression.stores if passes.turn[store.node] == turn)
        return [store for store in stores if passes.moving[store.operand] or passes.streams[store.node]]

    def _stream(self, turn: int, row: Value, columns: Columns) -> dict[int, Value]:
        """One step of a pass. It gives the elements for each of its reductions."""
        self.pace.step()
        known: dict[int, Value] = {}
        for index, node in enumerate(self.nodes):
            if self.passes.streams[index] and self.passes.turn[index] == turn and node.inputs:
                known[index] = values = self._compute(index, known, row, columns)
                if index in self.passes.kept:
                    self._kept_at(index, row, columns).store(values.to(in_memory(node.dtype), signed=False))
        for index, operand in self._streamed_stores(turn):
            self._store(operand, self._value(index, known, row, columns), row, columns)
        return {i: self._value(self.nodes[i].inputs[0], known, row, columns) for i in self._reductions(turn)}

    # Reductions

    def _neutral(self, index: int, lanes: int) -> Value:
        primitive, dtype, *_ = self.nodes[index]
        return self.code.value(neutral(primitive, dtype), element(dtype) * lanes)

    def _combine(self, index: int, elements: Value, running: Value) -> Value:
        primitive, dtype, *_ = self.nodes[index]
        return Primitives(self.isa, dtype).apply(primitive, [elements, running], dtype)

    def _join(self, index: int, running: Variable, elements: Value) -> None:
        for part in elements.split(running.type.lanes):
            running.set(self._combine(index, part, running.get()))

    def _folded(self, index: int, running: Value, lanes: int) -> Value:
        """Combines the two halves of `running` until only `lanes` are left."""
        while running.type.lanes > lanes:
            lower, upper = running.split(running.type.lanes // 2)
            running = self._combine(index, upper, lower)
        return running

    def _finish(self, index: int, result: Value) -> None:
        """Holds a reduction's result. Adding 0.0 turns -0.0 into 0.0, so that no order of comparing can change it."""
        has_negative_zero = result.type.kind == "f" and self.nodes[index].primitive != "sum"
        self.held[index] = result + 0.0 if has_negative_zero else result

    # Loops

    def _each_vector(self) -> Iterator[Columns]:
        """Gives the body of the loop over the widest vectors, then that of the loop over what is left."""
        first, end = self.at.column, self.at.column + self.at.columns
        rest = first + (self.at.columns & -self.width)
        with self.code.loop(first, rest, self.width) as column:
            yield Columns(self.isa, column, self.width)
        with self.code.loop(rest, end, LANES) as column:
            yield Columns(self.isa, column, LANES, (end - column).min(LANES))

    def _pass_along(self, turn: int, row: Value) -> None:
        """A pass along one row. A sum of floats keeps exactly `LANES` running results; others may keep more."""
        code, reductions = self.code, self._reductions(turn)
        narrow = {index: code.variable(self._neutral(index, LANES)) for index in reductions}
        in_any_order = (index for index in reductions if self.nodes[index][:2] != ("sum", "float32"))
        wide = {index: code.variable(self._neutral(index, self.width)) for index in in_any_order}
        for columns in self._each_vector():
            for index, elements in self._stream(turn, row, columns).items():
                if columns.present is None:
                    self._join(index, wide.get(index, narrow[index]), elements)
                else:
                    self._join(index, narrow[index], columns.mask.select(elements, self._neutral(index, LANES)))
        for index, running in narrow.items():
            if index in wide:
                self._join(index, running, self._folded(index, wide[index].get(), LANES))
            self._finish(index, _repeated(self._folded(index, running.get(), 1), self.isa.lanes))

    def _pass_down(self, turn: int, columns: Columns) -> None:
        """A pass down some columns. A sum of floats keeps `LANES` running rows, so its order is that along a row."""
        code, vector = self.code, F32 * columns.lanes
        running = {index: code.variable(self._neutral(index, columns.lanes)) for index in self._reductions(turn)}
        by_lane = {index: self.scratch[index] for index in running if index in self.scratch}
        for sums in by_lane.values():
            with code.loop(0, LANES) as lane:
                (sums + lane * vector.size).store(code.value(0, vector))
        with code.loop(0, self.height) as row:
            for index, elements in self._stream(turn, row, columns).items():
                if index in by_lane:
                    total = by_lane[index] + row % LANES * vector.size
                    total.store(elements + total.load(vector))
                else:
                    self._join(index, running[index], elements)
        for index, sums in by_lane.items():
            for half in (LANES >> halvings for halvings in range(1, LANES.bit_length())):
                with code.loop(0, half * vector.size, vector.size) as lower:
                    (sums + lower).store((sums + lower + half * vector.size).load(vector) + (sums + lower).load(vector))
            running[index].set(sums.load(vector))
        for index, result in running.items():
            self._finish(index, result.get())

    def write(self) -> None:
        at, turns = self.at, range(self.passes.count)
        busy = [turn for turn in turns if self._reductions(turn) or self._streamed_stores(turn)]
        self._hold([index for index, varies in enumerate(self.passes.varies) if not varies], at.row, self.one_vector)
        if self.expression.across:
            for columns in self._each_vector():
                for turn in turns:
                    self._before_pass(turn, at.row, columns)
                    if turn in busy:
                        self._pass_down(turn, columns)
            return
        with self.code.loop(at.row, at.row + at.rows) as row:
            for turn in turns:
                self._before_pass(turn, row, self.one_vector)
                if turn in busy:
                    self._pass_along(turn, row)


def row_kernel(module: Module, isa: Isa, expression: Expression, polls: bool) -> None:
    task = RowsTask.define(module)
    KernelCode(task, Position(task.job.grid, Axis, task.index), isa, expression, polls).write()
