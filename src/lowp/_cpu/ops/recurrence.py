"""A recurrent layer. Each step multiplies the last hidden state by the weights, and its *cell* gives the next state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lowp import _store
from lowp._cpu import memory
from lowp._cpu.isa.base import Isa
from lowp._cpu.llvm.ir import F32, I8, I32, Module, Value
from lowp._cpu.llvm.records import Integer, Pointer, Record
from lowp._cpu.ops.epilogue import SIGN_BIT
from lowp._cpu.ops.rows.expression import ExpressionNode
from lowp._cpu.ops.rows.primitives import Primitives
from lowp._cpu.program import Array, Code, Constant, Dispatch, Machine, Scratch, Task
from lowp._cpu.sizes import parts, round_up
from lowp._spec.symbols import where

_QUAD = 4  # codes in a lane
_ROUNDER = 1.5 * 2**23  # adding it leaves a small float, rounded to a whole number, in the low bits
_LARGEST_CODE = 255
_TERMS = 3  # of each column of codes: its scale, its zero point, and the sum of its centred codes


class Cell(NamedTuple):
    """The elementwise part of a step.

    A load's slot counts through the gates' products, then the states, then the inputs. A constant's slot is its bits.
    """

    nodes: tuple[ExpressionNode, ...]
    results: tuple[int, ...]  # the node that gives each state
    gates: int
    inputs: int


class _Sequence(Record):
    data: Pointer
    step_stride: Integer
    row_stride: Integer


class RecurrenceJob(Record):
    steps: Integer
    rows: Integer
    units: Integer
    first: _Sequence  # the initial states; `step_stride` goes from one state to the next
    inputs: Pointer
    out: _Sequence
    state_stride: Integer
    weights: Pointer
    panel_stride: Integer
    terms: Pointer
    codes: Pointer  # of the hidden state. Each row ends with their sum.
    codes_stride: Integer


class RecurrenceTask(Task):
    job: RecurrenceJob


class _Steps:
    """The parts of one step's code. A *panel* is the weights of one vector of units, for all gates."""

    def __init__(self, isa: Isa, job: RecurrenceJob, cell: Cell, is_ragged: bool) -> None:
        self._isa = isa
        self._job = job
        self._cell = cell
        self._is_ragged = is_ragged
        self._code = job.pointer.code
        self._vector = F32 * isa.lanes
        self._floats = Primitives(isa, "float32")
        self._shift = 0 if isa.a_is_unsigned else SIGN_BIT

    def _wanted(self, unit: Value) -> Value:
        return self._code.constant(I32, range(self._isa.lanes)) < (self._job.units - unit).to(I32)

    def load(self, row: Value, unit: Value) -> Value:
        place = row + F32.size * unit
        return place.load_lanes(self._vector, self._wanted(unit)) if self._is_ragged else place.load(self._vector)

    def store(self, row: Value, unit: Value, value: Value) -> None:
        place = row + F32.size * unit
        return place.store_where(value, self._wanted(unit)) if self._is_ragged else place.store(value)

    def _rounded(self, steps: Value, zero_point: Value) -> Value:
        above = self._floats.maximum(steps, (-zero_point).to(F32))
        rounded = self._floats.minimum(above, (_LARGEST_CODE - zero_point).to(F32)) + _ROUNDER
        return (rounded.view(I32) + zero_point) & _LARGEST_CODE

    def quantize(self, hidden: Value) -> tuple[Value, Value]:
        """Writes the hidden state's codes, as `functions.dynamic_quantize` would. Gives their scale and zero point."""
        code = self._code
        job = self._job
        lanes = self._isa.lanes
        lows, highs = code.variable(0, self._vector), code.variable(0, self._vector)
        with code.loop(0, job.rows) as row, code.loop(0, job.units, lanes) as unit:
            x = self.load(hidden + row * job.out.row_stride, unit)
            lows.set(self._floats.minimum(x, lows.get()))
            highs.set(self._floats.maximum(x, highs.get()))
        low, high = lows.get().reduce("fmin"), highs.get().reduce("fmax")
        scale = (low < high).select((high - low) / _LARGEST_CODE, 1).splat(lanes)
        zero_point = self._rounded(-low / scale, code.value(0, I32 * lanes))
        with code.loop(0, job.rows) as row:
            codes, total = job.codes + row * job.codes_stride, code.variable(0, I32 * lanes)
            with code.loop(0, job.units, lanes) as unit:
                rounded = self._rounded(self.load(hidden + row * job.out.row_stride, unit) / scale, zero_point)
                (codes + unit).store((rounded - self._shift).to(I8))
                total.set(total + self._wanted(unit).select(rounded - self._shift, 0))
            (codes + (job.codes_stride - I32.size)).store(total.get().reduce("add"))
        return scale, zero_point - self._shift

    def float_products(self, hidden: Value, panel: Value) -> list[Value]:
        code, vector = self._code, self._vector
        sums = [code.variable(0, vector) for _ in range(self._cell.gates)]
        with code.loop(0, self._job.units) as k:
            x = (hidden + F32.size * k).load(F32).splat(vector.lanes)
            for gate, total in enumerate(sums):
                total.set(self._isa.fma(x, (panel + (k * len(sums) + gate) * vector.size).load(vector), total.get()))
        return [total.get() for total in sums]

    def code_products(self, row: Value, panel: Value, unit: Value, scale: Value, zero_point: Value) -> list[Value]:
        code = self._code
        job = self._job
        size = self._vector.size
        words = I32 * self._isa.lanes
        codes, sums = job.codes + row * job.codes_stride, [code.variable(0, words) for _ in range(self._cell.gates)]
        with code.loop(0, job.units.parts(_QUAD)) as k:
            x = (codes + _QUAD * k).load(I32).splat(words.lanes).view(I8)
            for gate, total in enumerate(sums):
                w = (panel + (k * len(sums) + gate) * size).load(I8 * size)
                total.set(self._isa.dot_quads(total.get(), x, w))
        row_sum, products = (codes + (job.codes_stride - I32.size)).load(I32), []
        for gate, total in enumerate(sums):
            terms = job.terms + _TERMS * (F32.size * unit * len(sums) + gate * size)
            w_scale, w_zero_point, column_sum = ((terms + term * size).load(words) for term in range(_TERMS))
            exact = total - zero_point * column_sum - w_zero_point * row_sum
            products.append(exact.to(F32) * (scale * w_scale.view(F32)))
        return products

    def next_states(self, loaded: Sequence[Value]) -> list[Value]:
        values: list[Value] = []
        for primitive, dtype, inputs, slot in self._cell.nodes:
            if primitive == "load":
                values.append(loaded[slot])
            elif primitive == "constant":
                bits = self._code.value(slot, I32 * self._isa.lanes)
                values.append(bits.view(F32) if dtype == "float32" else bits)
            else:
                _, operand_dtype, *_ = self._cell.nodes[inputs[-1]]
                values.append(Primitives(self._isa, operand_dtype).apply(primitive, [values[i] for i in inputs], dtype))
        return [values[node] for node in self._cell.results]


def recurrence(module: Module, isa: Isa, cell: Cell, has_codes: bool, is_ragged: bool) -> None:
    task = RecurrenceTask.define(module)
    code = task.code
    job = task.job
    out = job.out
    states = range(len(cell.results))
    steps, inputs = _Steps(isa, job, cell, is_ragged), [_Sequence.at(job.inputs, i) for i in range(cell.inputs)]
    with code.loop(0, len(states)) as state, code.loop(0, job.rows) as row, code.loop(0, job.units, isa.lanes) as unit:
        first = steps.load(job.first.data + state * job.first.step_stride + row * job.first.row_stride, unit)
        steps.store(out.data + state * job.state_stride + row * out.row_stride, unit, first)
    with code.loop(0, job.steps) as step:
        task.leave_if_stopped()
        before = out.data + step * out.step_stride
        coding = steps.quantize(before) if has_codes else None
        with code.loop(0, job.units, isa.lanes) as unit, code.loop(0, job.rows) as row:
            panel, hidden = job.weights + unit // isa.lanes * job.panel_stride, before + row * out.row_stride
            products = steps.code_products(row, panel, unit, *coding) if coding else steps.float_products(hidden, panel)
            state_rows = [hidden + number * job.state_stride for number in states]
            input_rows = [x.data + step * x.step_stride + row * x.row_stride for x in inputs]
            loaded = [steps.load(start, unit) for start in (*state_rows, *input_rows)]
            for start, value in zip(state_rows, steps.next_states([*products, *loaded]), strict=True):
                steps.store(start + out.step_stride, unit, value)


def _in_panels(columns: np.ndarray, gates: int, lanes: int, run: int = 1) -> np.ndarray:
    """(depth, gates * units) as (panels, depth / run, gates, lanes, run), padded with zeros."""
    by_gate = columns.reshape(len(columns), gates, -1)
    padded = np.pad(by_gate, [(0, -len(columns) % run), (0, 0), (0, -by_gate.shape[2] % lanes)])
    arranged = padded.reshape(len(padded) // run, run, gates, -1, lanes).transpose(3, 0, 2, 4, 1)
    packed = memory.empty(arranged.size, arranged.dtype).reshape(arranged.shape)
    packed[...] = arranged
    return packed


class RecurrentWeights:
    """`w` is (units, gates * units). If it holds codes, `scale` and `zero_point` have an entry for each column."""

    def __init__(
        self, isa: Isa, cell: Cell, w: np.ndarray, scale: np.ndarray | None, zero_point: np.ndarray | None
    ) -> None:
        self._isa = isa
        self._cell = cell
        self._terms = None
        if scale is not None and zero_point is not None:
            shift = SIGN_BIT if w.dtype == np.uint8 else 0
            column_sums = w.sum(0, np.int32) - len(w) * zero_point.astype(np.int32)
            terms = np.stack([scale.view(np.int32), zero_point.astype(np.int32) - shift, column_sums])
            self._terms = Constant(_in_panels(terms, cell.gates, isa.lanes).swapaxes(1, 2).copy())
            w = (w.view(np.uint8) ^ shift).view(np.int8)
        layout = cell.gates, isa.lanes, _QUAD // w.itemsize
        self._panels = _store.shared(lambda: _in_panels(w, *layout), "recurrent panels", layout, w)

    def lower(self, machine: Machine, first: Array, *inputs: Array, out: Array) -> list[Dispatch]:
        """`first` is (states, rows, units), each input is (steps, rows, units), and `out` is (1 + steps, *first)."""
        if not out.layout.nbytes:
            return []
        length, _, rows, units = out.layout.shape
        step_stride, state_stride, row_stride, _ = out.layout.strides
        lanes, codes_stride = self._isa.lanes, round_up(units, self._isa.lanes) + I32.size

        def sequence(x: Array) -> _Sequence:
            return _Sequence(data=x.start, step_stride=x.layout.strides[0], row_stride=x.layout.strides[1])

        job = RecurrenceJob(
            steps=length - 1,
            rows=rows,
            units=units,
            first=sequence(first),
            inputs=list(map(sequence, inputs)),
            out=_Sequence(data=out.start, step_stride=step_stride, row_stride=row_stride),
            state_stride=state_stride,
            weights=Constant(self._panels),
            panel_stride=self._panels[0].nbytes,
            terms=self._terms,
            codes=Scratch(rows * codes_stride),
            codes_stride=codes_stride,
        )
        code = Code(recurrence, self._isa, (self._cell, self._terms is not None, units % lanes != 0))
        cycles = length * rows * parts(self._panels.nbytes, self._isa.vector_bytes)
        return [Dispatch(code, RecurrenceTask, job, where(rows, 1, 0), 1, cycles, polls_per_task=length)]
