"""The door from Python: a CPython builtin that checks its arguments against those planned for, then runs a program.

`call(out, *inputs)` gives the result, allocating it if `out` is None. It gives None, having done nothing, if an
argument is not as planned or `out` is not safe to write. Its `self` is a tuple that starts with a `CallRecord`'s bytes.
"""

from __future__ import annotations

from lowp._cpu.isa.base import Isa
from lowp._cpu.llvm.ir import BOOL, I64, PTR, Module, Value
from lowp._cpu.llvm.records import WORD, Integer, Pointer, Record, Signature
from lowp._cpu.program import BAD_INDEX, OVERFLOWED
from lowp._cpu.python import objects
from lowp._cpu.python.native import Borrowed, Call, NumpyArray, integer, new_array, type_of
from lowp._cpu.runtime.records import ARENA_SLOT, RESULT_SLOT, ROWS_SLOT, Executable, ThreadPool

ARRAY, ROWS, TRUSTED, NUMBER = range(4)  # what an argument is expected to be


class Expected(Record):
    """One argument. An array's shape and then its strides follow; for `ROWS`, those of a matrix."""

    form: Integer
    type_number: Integer
    element_bytes: Integer
    axes: Integer
    low: Integer  # a number's range, or that of the count of rows
    high: Integer


class CallRecord(Record):
    """An `Expected` for the result and for each input follows it."""

    arguments: Integer
    settings: Integer  # the pool's `settings` when this was planned
    may_allocate: Integer  # whether the result was planned as a new array is laid out
    has_rows: Integer
    own_workspace: Pointer  # null if each call borrows one
    executable_at: Integer
    # Python objects
    overflow_message: Pointer  # null unless the program may fail, and so must not write to an array of the user's
    result_dtype: Pointer
    overflow_error: Pointer
    index_message: Pointer
    index_error: Pointer
    none: Pointer
    array_type: Pointer
    integer_type: Pointer


class Span(Record, mutable=True):
    """What was learnt of an array: the addresses of its first byte and the one past its last, and its rows."""

    first: Integer
    end: Integer
    rows: Integer


class Matches(Signature, returns=BOOL):
    interface: CallRecord
    expected: Expected
    argument: Pointer
    model: Pointer  # the first input, whose leading axes a result of rows must share
    span: Span


def _shape(expected: Expected) -> Value:
    return expected.pointer + Expected.size


def _next(expected: Expected) -> Value:
    return _shape(expected) + 2 * WORD * expected.axes


def _define_matches(module: Module) -> Matches:
    function = Matches.define(module, "matches")
    code = function.code
    expected = function.expected
    array = NumpyArray(function.argument)

    def refuse_if(condition: Value) -> None:
        with code.when(condition):
            code.leave(0)

    function.span.set(first=0, end=0)
    with code.when(expected.form == TRUSTED):
        code.leave(1)
    kind = type_of(array.pointer)
    with code.when(expected.form == NUMBER):
        refuse_if(kind != function.interface.integer_type)
        value, fits = integer(array.pointer)
        code.leave(fits & (value >= expected.low) & (value <= expected.high))

    refuse_if(kind != function.interface.array_type)
    refuse_if(array.has_other_dtype(expected.type_number))
    is_rows = expected.form == ROWS
    axes = array.axes
    model = NumpyArray(function.model)
    refuse_if((axes == 0) & is_rows)
    with code.when(is_rows):
        refuse_if(axes != model.axes)
    refuse_if((axes != expected.axes) & ~is_rows)

    # Innermost axis first. Each leading axis of rows must step over all of those within it.
    first = code.variable(array.data)
    last = code.variable(array.data)
    rows = code.variable(1)
    is_empty, misplaced = code.variable(0, BOOL), code.variable(0, BOOL)
    with code.loop(0, axes) as back:
        axis, is_leading = axes - 1 - back, is_rows & (back > 0)
        planned = _shape(expected) + WORD * is_leading.select(0, expected.axes - 1 - back)
        length, stride = array.length(axis), array.stride(axis)
        wanted_length, wanted_stride = code.variable(planned.load(I64)), (planned + WORD * expected.axes).load(I64)
        with code.when(is_leading):
            wanted_length.set(model.length(axis))
        refuse_if(length != wanted_length)
        misplaced.set(misplaced | (length > 1) & (stride != wanted_stride * rows))
        is_empty.set(is_empty | (length == 0))
        rows.set(is_leading.select(rows * length, rows))
        first.set(first + ((length - 1) * stride).min(0))
        last.set(last + ((length - 1) * stride).max(0))
    refuse_if(misplaced & ~is_empty)
    with code.when(~is_empty):
        function.span.set(first=first.get(), end=last + expected.element_bytes)
    function.span.rows = rows.get()
    code.leave(~is_rows | (rows >= expected.low) & (rows <= expected.high))
    return function


class _Entry:
    """The steps of `call`."""

    def __init__(self, function: Call) -> None:
        self.code = function.code
        self._objects, self._count = function.objects, function.count
        self.interface = CallRecord.at(function.record())
        self.executable = Executable.at(self.interface.pointer + self.interface.executable_at)
        self.pool, self.out = ThreadPool.at(self.executable.pool), function.objects.load(PTR)
        self._expected_result = Expected.at(self.interface.pointer + CallRecord.size)

    def _argument(self, index: Value | int) -> Value:
        return (self._objects + WORD * index).load(PTR)

    def _decline_if(self, condition: Value) -> None:
        with self.code.when(condition):
            self.code.call("Py_IncRef", None, self.interface.none)
            self.code.leave(self.interface.none)

    def check_arguments(self, matches: Matches) -> Value:
        """Gives the count of rows."""
        code = self.code
        interface = self.interface
        out = self.out
        self._decline_if((self._count != interface.arguments) | (interface.settings != self.pool.settings))
        span, out_span = (Span.local(code, first=0, end=0, rows=0) for _ in range(2))
        cursor, rows = code.variable(_next(self._expected_result)), code.variable(0)
        common = {"interface": interface, "model": self._argument((self._count > 1).to(I64, signed=False))}

        def check_out() -> None:
            self._decline_if(~matches(**common, expected=self._expected_result, argument=out, span=out_span))
            read_only = NumpyArray(out).lacks(objects.WRITEABLE)
            self._decline_if(read_only | (interface.overflow_message != 0))

        self._decline_if((out == interface.none) & (interface.may_allocate == 0))
        with code.loop(1, self._count) as index:
            expected = Expected.at(cursor.get())
            self._decline_if(~matches(**common, expected=expected, argument=self._argument(index), span=span))
            with code.when(index == 1):  # only now is the model known to be an array
                rows.set(span.rows)
                with code.when(out != interface.none):
                    check_out()
            self._decline_if((span.first < out_span.end) & (out_span.first < span.end))
            cursor.set(_next(expected))
        return rows.get()

    def new_result(self) -> Value:
        """Allocates the result. It gives a new reference, or null if that failed."""
        code, expected = self.code, self._expected_result
        axes, shape = code.variable(expected.axes), code.variable(_shape(expected))
        with code.when(self.interface.has_rows != 0):
            model = NumpyArray(self._argument(1))
            axes.set(model.axes)
            shape.set(code.stack(WORD * objects.MOST_AXES))
            with code.loop(0, axes) as axis:
                (shape + WORD * axis).store(model.length(axis))
            (shape + WORD * (axes - 1)).store((_shape(expected) + WORD).load(I64))
        return new_array(axes, shape, self.interface.result_dtype)

    def fill_table(self, table: Value, result: Value, rows: Value) -> None:
        code, cursor = self.code, self.code.variable(self._expected_result.pointer)
        (table + WORD * ARENA_SLOT).store(table + self.executable.arena_at)
        (table + WORD * ROWS_SLOT).store(rows)
        with code.loop(0, self._count) as index:
            expected, slot = Expected.at(cursor.get()), table + WORD * (RESULT_SLOT + index)
            argument = (index == 0).select(result, self._argument(index))
            is_number, is_array = code.either(expected.form == NUMBER)
            with is_number:
                slot.store(integer(argument)[0])
            with is_array:
                slot.store(NumpyArray(argument).data)
            cursor.set(_next(expected))


def entry(module: Module, isa: Isa) -> None:
    matches = _define_matches(module)
    steps = _Entry(Call.define(module))
    code, interface = steps.code, steps.interface
    rows = steps.check_arguments(matches)

    result = code.variable(steps.out)
    allocate, reuse = code.either(result == interface.none)
    with allocate:
        result.set(steps.new_result())
        with code.when(result == 0):
            code.leave(0)
    with reuse:
        code.call("Py_IncRef", None, result)

    borrowed = Borrowed(code, steps.executable, interface.own_workspace)
    with code.when(borrowed.memory == 0):
        code.call("Py_DecRef", None, result)
        code.leave(code.call("PyErr_NoMemory", PTR))
    steps.fill_table(borrowed.workspace, result.get(), rows)
    stop = borrowed.run().stop
    borrowed.give_back()

    with code.when(stop != 0):
        code.call("Py_DecRef", None, result)
        with code.when((stop == OVERFLOWED) & (code.call("PyErr_Occurred", PTR) == 0)):
            code.call("PyErr_SetObject", None, interface.overflow_error, interface.overflow_message)
        with code.when((stop == BAD_INDEX) & (code.call("PyErr_Occurred", PTR) == 0)):
            code.call("PyErr_SetObject", None, interface.index_error, interface.index_message)
        code.leave(0)
    code.leave(result)
