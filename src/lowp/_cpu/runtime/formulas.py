"""Symbolic sizes as a list of steps, and the native code that works them out at each call."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from lowp._cpu.llvm.ir import BOOL, F64, I64, Module, Value
from lowp._cpu.llvm.records import WORD, Integer, Pointer, Record, Signature
from lowp._spec.symbols import LARGEST_PRODUCT, OPERATIONS, Symbolic, in_order

_CODES = {operation: code for code, operation in enumerate(OPERATIONS)}
_LARGEST_SUM = 2**62


class Formula(Record):
    """One of `symbols.OPERATIONS`. Its other fields are slots in a table of values."""

    operation: Integer
    target: Integer
    first: Integer
    second: Integer
    third: Integer


class Formulas(NamedTuple):
    """A call fills the first slots of `values` with its *readings*: the sizes that its arguments give."""

    values: array
    steps: array
    guards: array  # slots that must not be 0


class FormulaWriter:
    """Gives each size a slot. `readings` are bare symbols, and those of one symbol must agree."""

    def __init__(self, readings: Sequence[Symbolic]) -> None:
        self.formulas = Formulas(array("q", [0] * len(readings)), array("q"), array("q"))
        self._slots: dict[int, int] = {}  # by the expression's number
        self._constants: dict[int, int] = {}
        for slot, symbol in enumerate(readings):
            if (first := self._slots.setdefault(symbol.number, slot)) != slot:
                difference = self._step("add", first, self._step("multiply", slot, self.slot(-1)))
                self.formulas.guards.append(self._step("is_zero", difference))

    def slot(self, size: int) -> int:
        if type(size) is not Symbolic:
            if size not in self._constants:
                self._constants[size] = self._new_slot((size + 2**63) % 2**64 - 2**63)
            return self._constants[size]
        if size.number not in self._slots:
            for step in in_order([size], self._slots):
                self._slots[step.number] = self._step(step.operation, *map(self.slot, step.operands))
        return self._slots[size.number]

    def require(self, condition: Symbolic, outcome: bool) -> None:
        slot = self.slot(condition)
        self.formulas.guards.append(slot if outcome else self._step("is_zero", slot))

    def _new_slot(self, value: int) -> int:
        self.formulas.values.append(value)
        return len(self.formulas.values) - 1

    def _step(self, operation: str, first: int, second: int = 0, third: int = 0) -> int:
        target = self._new_slot(0)
        self.formulas.steps.extend((_CODES[operation], target, first, second, third))
        return target


class Evaluate(Signature, returns=BOOL):
    """Fills `values` from its readings. It gives whether they stayed in range and the guards hold."""

    values: Pointer
    steps: Pointer
    step_count: Integer
    guards: Pointer
    guard_count: Integer


def _floor_divide(a: Value, b: Value) -> Value:
    top, bottom = (b < 0).select(-a, a), b.max(-b).max(1)
    flip = top >> 63  # the floor of a negative quotient is the complement of its complement's
    return (b == 0).select(0, ((top ^ flip) // bottom) ^ flip)


def define_evaluate(module: Module) -> Evaluate:
    """All but division are computed and then chosen among, since a branch on the operation would be mispredicted."""
    function = Evaluate.define(module, "evaluate")
    code, values = function.code, function.values
    with code.loop(0, function.step_count) as index:
        step = Formula.at(function.steps, index)
        a, b, c = ((values + WORD * slot).load(I64) for slot in (step.first, step.second, step.third))
        results = {
            "multiply": a * b,
            "smaller": a.min(b),
            "larger": a.max(b),
            "is_zero": (a == 0).to(I64, signed=False),
            "is_natural": (a >= 0).to(I64, signed=False),
            "where": (a != 0).select(b, c),
        }
        result = code.variable(a + b)
        for operation, value in results.items():
            result.set((step.operation == _CODES[operation]).select(value, result))
        with code.when(step.operation == _CODES["divide"]):
            result.set(_floor_divide(a, b))
        product = a.to(F64) * b.to(F64)
        is_huge = (step.operation == _CODES["multiply"]) & ((product > LARGEST_PRODUCT) | (product < -LARGEST_PRODUCT))
        with code.when(is_huge | (result >= _LARGEST_SUM) | (result <= -_LARGEST_SUM)):
            code.leave(0)
        (values + WORD * step.target).store(result.get())
    with code.loop(0, function.guard_count) as index:
        slot = (function.guards + WORD * index).load(I64)
        with code.when((values + WORD * slot).load(I64) == 0):
            code.leave(0)
    code.leave(1)
    return function
