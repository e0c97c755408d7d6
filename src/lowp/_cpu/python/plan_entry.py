"""The door from Python to a plan: a CPython builtin that works out the sizes for its arguments, then runs.

`call(*arrays, *numbers)` gives a list of new arrays. It gives None, having done nothing, if the plan is not for such
arguments. If a task ends the run, it gives the bytes of the `Run`, which say why.

A second builtin finds those arrays in dicts, which in Python would take as long as a tiny model does.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from lowp._cpu.isa.base import Isa
from lowp._cpu.llvm.ir import BOOL, I64, PTR, Function, Module, Operand, Value
from lowp._cpu.llvm.records import WORD, Integer, Pointer, Record, Signature
from lowp._cpu.python import objects
from lowp._cpu.python.native import Borrowed, Call, NumpyArray, integer, new_array, type_of
from lowp._cpu.runtime.formulas import Evaluate, define_evaluate
from lowp._cpu.runtime.records import ARENA_SLOT, RESULT_SLOT, Executable, Run, ThreadPool
from lowp._spec.symbols import LARGEST_SYMBOL

READ = -1  # the length of an input's axis that is the next reading
MOST_NAMES = 256  # so that the stack frame stays within a page


class Described(Record):
    """An input, followed by each axis's length or `READ`; or a result, followed by each axis's slot."""

    type_number: Integer
    dtype: Pointer
    axes: Integer


class Door(Record):
    """A `Described` for each input and then for each result follows it."""

    pool: Pointer
    settings: Integer  # the pool's, when this was bound
    inputs: Integer
    numbers: Integer
    results: Integer
    own_workspace: Pointer  # null if each call borrows one
    blank: Pointer  # a `Sizing` that never changes
    kept: Pointer  # one for calls to work in; null if the sizes are fixed, and `blank` is finished
    sizing_bytes: Integer
    executable_at: Integer
    steps: Pointer
    step_count: Integer
    guards: Pointer
    guard_count: Integer
    sized: Pointer  # pairs of a word and the slot that is added to it
    sized_count: Integer
    choices: Pointer  # a word, the first that it may copy, and the slot that says which
    choice_count: Integer
    # Python objects
    none: Pointer
    array_type: Pointer
    integer_type: Pointer


class Sizing(Record, mutable=True):
    """The formulas' values follow it, and then the `Executable` that they finish. A repeated size finds both ready."""

    busy: Integer
    stale: Integer


class Names(Record):
    """Each argument's key follows it: first those in the dict that a call passes, then those in `others`."""

    plan: Pointer  # the state of the plan's own builtin
    passed: Integer
    count: Integer
    others: Pointer
    dict_type: Pointer
    none: Pointer


class CallByName(Call):
    """Its one argument is a dict, which must have no other keys."""


class _OnSizing(Signature):
    door: Door
    sizing: Sizing
    objects: Pointer


class _Prepare(_OnSizing, returns=BOOL):
    pass


class _RunPlan(_OnSizing, returns=PTR):
    pass


def _word(table: Value, index: Operand) -> Value:
    return table + WORD * index


@contextmanager
def _each_described(code: Function, door: Door, count: Value) -> Iterator[tuple[Value, Described, Value]]:
    """A loop over the first `count`, with each one's number and the words that follow it."""
    cursor = code.variable(door.pointer + Door.size)
    with code.loop(0, count) as number:
        described = Described.at(cursor.get())
        yield number, described, described.pointer + Described.size
        cursor.set(_word(described.pointer + Described.size, described.axes))


def _define_read(module: Module) -> _Prepare:
    """Checks the arguments, and takes the readings."""
    function = _Prepare.define(module, "read")
    code = function.code
    door = function.door
    sizing = function.sizing
    reading = code.variable(sizing.pointer + Sizing.size)

    def refuse_if(condition: Value) -> None:
        with code.when(condition):
            code.leave(0)

    def take(size: Value) -> None:
        refuse_if((size < 0) | (size > LARGEST_SYMBOL))
        with code.when(reading.load(I64) != size):
            sizing.set(stale=1)
            reading.store(size)
        reading.set(reading + WORD)

    with _each_described(code, door, door.inputs) as (number, described, lengths):
        array = NumpyArray(_word(function.objects, number).load(PTR))
        refuse_if(type_of(array.pointer) != door.array_type)
        refuse_if(array.has_other_dtype(described.type_number) | array.lacks(objects.C_CONTIGUOUS))
        refuse_if(array.axes != described.axes)
        with code.loop(0, described.axes) as axis:
            wanted = _word(lengths, axis).load(I64)
            is_read, is_fixed = code.either(wanted == READ)
            with is_read:
                take(array.length(axis))
            with is_fixed:
                refuse_if(array.length(axis) != wanted)
    with code.loop(door.inputs, door.inputs + door.numbers) as number:
        argument = _word(function.objects, number).load(PTR)
        refuse_if(type_of(argument) != door.integer_type)
        take(integer(argument)[0])  # which is -1 if it does not fit
    code.leave(1)
    return function


def _define_finish(module: Module, evaluate: Evaluate) -> _Prepare:
    """Puts the sizes into the executable, if the plan holds for them."""
    function = _Prepare.define(module, "finish")
    code = function.code
    door = function.door
    sizing = function.sizing
    with code.when(sizing.stale == 0):
        code.leave(1)
    values = sizing.pointer + Sizing.size
    words = sizing.pointer + door.executable_at
    blank = door.blank + door.executable_at
    formulas = {name: getattr(door, name) for name in ("steps", "step_count", "guards", "guard_count")}
    with code.when(~evaluate(values=values, **formulas)):
        code.leave(0)
    with code.loop(0, 2 * door.sized_count, 2) as first:
        word, slot = (_word(door.sized, first + field).load(I64) for field in range(2))
        _word(words, word).store(_word(blank, word).load(I64) + _word(values, slot).load(I64))
    with code.loop(0, 3 * door.choice_count, 3) as first:
        word, option, slot = (_word(door.choices, first + field).load(I64) for field in range(3))
        _word(words, word).store(_word(blank, option + _word(values, slot).load(I64)).load(I64))
    sizing.set(stale=0)
    code.leave(1)
    return function


def _define_run(module: Module) -> _RunPlan:
    function = _RunPlan.define(module, "run")
    code = function.code
    door = function.door
    values = function.sizing.pointer + Sizing.size
    executable = Executable.at(function.sizing.pointer + door.executable_at)
    borrowed = Borrowed(code, executable, door.own_workspace)
    with code.when(borrowed.memory == 0):
        code.leave(code.call("PyErr_NoMemory", PTR))
    table, shape = borrowed.workspace, code.stack(WORD * objects.MOST_AXES)
    results = code.call("PyList_New", PTR, door.results)

    def fail_if(condition: Value) -> None:
        with code.when(condition):
            borrowed.give_back()
            code.call("Py_DecRef", None, results)
            code.leave(0)

    fail_if(results == 0)
    _word(table, ARENA_SLOT).store(table + executable.arena_at)
    with _each_described(code, door, door.inputs + door.results) as (number, described, slots):
        is_input, is_result = code.either(number < door.inputs)
        with is_input:
            array = NumpyArray(_word(function.objects, number).load(PTR))
            _word(table, RESULT_SLOT + door.results + number).store(array.data)
        with is_result:
            with code.loop(0, described.axes) as axis:
                _word(shape, axis).store(_word(values, _word(slots, axis).load(I64)).load(I64))
            result = new_array(described.axes, shape, described.dtype)
            fail_if(result == 0)
            _word(table, RESULT_SLOT + number - door.inputs).store(NumpyArray(result).data)
            code.call("PyList_SetItem", None, results, number - door.inputs, result)
    run = borrowed.run()
    with code.when(run.stop != 0):
        fail_if(code.call("PyErr_Occurred", PTR) != 0)
        borrowed.give_back()
        code.call("Py_DecRef", None, results)
        code.leave(code.call("PyBytes_FromStringAndSize", PTR, run.pointer, Run.size))
    borrowed.give_back()
    code.leave(results)
    return function


def plan_entry(module: Module, isa: Isa) -> None:
    read = _define_read(module)
    finish = _define_finish(module, define_evaluate(module))
    run = _define_run(module)
    function = Call.define(module)
    code, door = function.code, Door.at(function.record())
    result, memory = code.variable(door.none), code.variable(door.blank)
    with code.when(
        (function.count == door.inputs + door.numbers) & (door.settings == ThreadPool.at(door.pool).settings)
    ):
        with code.when(door.kept != 0):
            memory.set(door.kept)
            with code.when(~Sizing.at(door.kept).address("busy").atomic_replace(0, 1)):  # another call has it
                memory.set(code.call("PyMem_RawMalloc", PTR, door.sizing_bytes))
                with code.when(memory == 0):
                    code.leave(code.call("PyErr_NoMemory", PTR))
                with code.loop(0, door.sizing_bytes, WORD) as offset:
                    (memory + offset).store((door.blank + offset).load(I64))
        arguments = {"door": door, "sizing": Sizing.at(memory.get()), "objects": function.objects}
        with code.when(read(**arguments)), code.when(finish(**arguments)):
            result.set(run(**arguments))
        with code.when(memory == door.kept):
            Sizing.at(door.kept).address("busy").atomic("xchg", 0)
        with code.when((memory != door.kept) & (memory != door.blank)):
            code.call("PyMem_RawFree", None, memory)
    with code.when(result == door.none):
        code.call("Py_IncRef", None, door.none)
    code.leave(result)
    _define_call_by_name(module, function)


def _define_call_by_name(module: Module, call: Call) -> None:
    function = CallByName.define(module)
    code = function.code
    names = Names.at(function.record())
    passed = function.objects.load(PTR)
    arguments = code.stack(WORD * MOST_NAMES)
    found = code.variable(0)
    result = code.variable(names.none)
    with (
        code.when(type_of(passed) == names.dict_type),
        code.when(code.call("PyDict_Size", I64, passed) == names.passed),
    ):
        with code.repeat() as stop_if:
            stop_if(found == names.count)
            key = _word(names.pointer + Names.size, found).load(PTR)
            argument = code.call("PyObject_GetItem", PTR, (found < names.passed).select(passed, names.others), key)
            with code.when(argument == 0):
                code.call("PyErr_Clear", None)
            stop_if(argument == 0)
            _word(arguments, found).store(argument)
            found.set(found + 1)
        with code.when(found == names.count):
            result.set(call(state=names.plan, objects=arguments, count=names.count))
            with code.when(result == names.none):
                code.call("Py_DecRef", None, names.none)
        with code.loop(0, found.get()) as number:
            code.call("Py_DecRef", None, _word(arguments, number).load(PTR))
    with code.when(result == names.none):
        code.call("Py_IncRef", None, names.none)
    code.leave(result)
