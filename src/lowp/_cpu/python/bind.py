"""From a program or a plan to a builtin that runs it: the one place where code is loaded and addresses are taken."""

from __future__ import annotations

import ctypes
import struct
import sys
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from lowp._cpu import host, kernels
from lowp._cpu.layout import Layout
from lowp._cpu.llvm import jit
from lowp._cpu.llvm.records import WORD
from lowp._cpu.plans import ModelPlan
from lowp._cpu.program import OVERFLOWED, Argument, Code, Late, Machine, Number, Program
from lowp._cpu.python import entry, native, objects, plan_entry
from lowp._cpu.runtime import pool, threads
from lowp._cpu.runtime.formulas import Formula
from lowp._cpu.runtime.link import Image, Relocatable
from lowp._cpu.runtime.records import Executable, Execute, Run

Call: TypeAlias = "Callable[..., np.ndarray | None]"

_MOST_ATOMIC_CYCLES = 200_000
_METH_FASTCALL = 0x80
_TOO_MANY_BYTES = 2**62
_BAD_INDEX = "an index is negative or past the end of what it selects from; check the model's inputs"


def locate(code: Code | jit.Compiled, name: str) -> int:
    """The address of a function, compiling its module if need be."""
    unit = jit.link(code) if isinstance(code, jit.Compiled) else jit.load(code.generator, code.subject, *code.variant)
    return unit[name]


@cache
def _load_pool() -> None:
    objects.check_offsets()
    for name in native.PYTHON_FUNCTIONS:
        jit.define_symbol(name, host.function_address(getattr(ctypes.pythonapi, name)))
    jit.define_symbol("PyArray_Empty", objects.empty_function())
    jit.define_symbol("lowp_yield", host.yield_function())
    threads.use_pool_code(locate(Code(pool.pool_code, kernels.best().isa, (host.architecture(),)), Execute.__name__))


@cache
def _builtin_maker(
    generator: Callable[..., None], signature: type[native.Call] = native.Call
) -> Callable[[tuple[Any, ...]], Any]:
    _load_pool()
    address = locate(Code(generator, kernels.best().isa), signature.__name__)
    definition = threads.immortal(struct.pack("PPiP", threads.immortal(b"lowp_call\0"), address, _METH_FASTCALL, 0))
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    new_builtin = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    return lambda state: new_builtin(definition, state, None)


def _placed(image: Relocatable, team: threads.Team | None) -> array:
    """The image's words, with their addresses."""
    words = image.words[:]
    words[Executable.offset("pool") // WORD] = threads.POOL
    words[Executable.offset("team") // WORD] = team.parallel if team else 0
    stored: list[Any] = [code for code, _ in image.functions if isinstance(code, jit.Compiled)]
    if stored:
        jit.link_all(stored)
    functions = [locate(code, name) for code, name in image.functions]
    constants = [constant.ctypes.data for constant in image.constants]
    for pairs, addresses in (image.function_words, functions), (image.constant_words, constants):
        for word, number in zip(pairs[::2], pairs[1::2], strict=True):
            words[word] += addresses[number]
    return words


def _expected(argument: Late, rows: Number | None) -> list[int]:
    assert isinstance(argument, Argument | Number)
    layout, bounds = (None, argument) if isinstance(argument, Number) else (argument.layout, rows)
    shape: tuple[int, ...]
    if layout is None:
        form = entry.NUMBER if bounds is argument else entry.TRUSTED
        shape = ()
        dtype = np.dtype(np.int8)
    else:
        form = entry.ROWS if rows else entry.ARRAY
        shape = layout.shape + layout.strides
        dtype = layout.dtype
    expected = entry.Expected(
        form=form,
        type_number=dtype.num,
        element_bytes=dtype.itemsize,
        axes=len(shape) // 2,
        low=bounds.low if bounds else 0,
        high=bounds.high if bounds else 0,
    )
    return [*expected.words, *shape]


def bind(program: Program, team: threads.Team | None = None) -> Call:
    """The builtin that `entry.py` describes. With a `team`, it runs on those threads."""
    assert isinstance(program.result, Argument)
    result = program.result.layout
    settings = threads.settings.value
    make_builtin = _builtin_maker(entry.entry)
    assert result is not None
    assert program.inputs, "the result is checked beside the first input"
    if max(result.nbytes, *result.strides, 0) >= _TOO_MANY_BYTES:
        raise MemoryError(f"a result of about {result.nbytes:.1e} bytes is too large to allocate")
    image = Image(program)
    if image.threads > 1:
        threads.place_workers()
    workspace = image.own_workspace()
    arguments = program.result, *program.inputs
    expected = [
        word for at, given in enumerate(arguments) for word in _expected(given, program.rows if at < 2 else None)
    ]
    interface = entry.CallRecord(
        arguments=len(arguments),
        settings=settings,
        may_allocate=result.dtype.isnative and result == Layout.contiguous(result.shape, result.dtype),
        has_rows=program.rows is not None,
        own_workspace=0 if workspace is None else workspace.ctypes.data,
        executable_at=entry.CallRecord.size + WORD * len(expected),
        overflow_message=id(program.overflow_message) if program.overflow_message else 0,
        result_dtype=id(result.dtype),
        overflow_error=id(OverflowError),
        index_message=id(_BAD_INDEX),
        index_error=id(IndexError),
        none=id(None),
        array_type=id(np.ndarray),
        integer_type=id(int),
    )
    relocatable = image.relocatable
    data = (array("q", interface.words + expected) + _placed(relocatable, team)).tobytes()
    return make_builtin((data, program.overflow_message, result.dtype, relocatable.constants, workspace))


class BoundPlan:
    """A plan, ready to run. `call` is the builtin that `plan_entry.py` describes, until lowp's settings change."""

    def __init__(self, plan: ModelPlan, team: threads.Team | None, settings: int) -> None:
        self.plan, self._settings = plan, settings
        make_builtin = _builtin_maker(plan_entry.plan_entry)
        values, steps, guards = plan.formulas
        if plan.machine.threads > 1:
            threads.place_workers()
        is_fixed = not plan.numbers and all(None not in shape for _, shape in plan.inputs)
        head = array("q", plan_entry.Sizing(busy=0, stale=not is_fixed).words) + values
        placed, cycles = _placed(plan.image, team), Executable.offset("cycles") // WORD
        is_brief = (
            is_fixed and placed[cycles] < _MOST_ATOMIC_CYCLES and placed[Executable.offset("threads") // WORD] == 1
        )
        # A brief plan that changes its inputs keeps the GIL, which is cheaper than a lock.
        self.is_atomic = plan.overwrites and is_brief and getattr(sys, "_is_gil_enabled", lambda: True)()
        if self.is_atomic:
            placed[cycles] = 0
        blank = head + placed
        kept = None if is_fixed else blank[:]
        door = plan_entry.Door(
            pool=threads.POOL,
            settings=settings,
            inputs=len(plan.inputs),
            numbers=plan.numbers,
            results=len(plan.results),
            own_workspace=0 if plan.own_workspace is None else plan.own_workspace.ctypes.data,
            blank=_address(blank),
            kept=0 if kept is None else _address(kept),
            sizing_bytes=WORD * len(blank),
            executable_at=WORD * len(head),
            steps=_address(steps),
            step_count=WORD * len(steps) // Formula.size,
            guards=_address(guards),
            guard_count=len(guards),
            sized=_address(plan.sized),
            sized_count=len(plan.sized) // 2,
            choices=_address(plan.choices),
            choice_count=len(plan.choices) // 3,
            none=id(None),
            array_type=id(np.ndarray),
            integer_type=id(int),
        )
        operands: list[tuple[str, Sequence[int | None]]] = [*plan.inputs, *plan.results]
        words, dtypes = array("q", door.words), [np.dtype(name) for name, _ in operands]
        for dtype, (_, axes) in zip(dtypes, operands, strict=True):
            words.extend(plan_entry.Described(type_number=dtype.num, dtype=id(dtype), axes=len(axes)).words)
            words.extend(plan_entry.READ if axis is None else axis for axis in axes)
        self._state = words.tobytes(), blank, kept, dtypes, plan
        self.call: Callable[..., Any] = make_builtin(self._state)

    def by_name(self, passed: Sequence[str], others: Sequence[str], found_in: dict) -> Callable[[Any], Any] | None:
        """As `call`, for a dict of the `passed` arrays. It finds the `others` itself. None if there are too many."""
        keys = (*passed, *others)
        if len(keys) > plan_entry.MOST_NAMES:
            return None
        names = plan_entry.Names(
            plan=id(self._state),
            passed=len(passed),
            count=len(keys),
            others=id(found_in),
            dict_type=id(dict),
            none=id(None),
        )
        record = array("q", [*names.words, *map(id, keys)]).tobytes()
        return _builtin_maker(plan_entry.plan_entry, plan_entry.CallByName)((record, self._state, keys, found_in))

    @classmethod
    def of(cls, make: Callable[[Machine], ModelPlan], team: threads.Team | None = None) -> BoundPlan:
        settings = threads.settings.value  # first, so that a change during planning is seen
        return cls(make(threads.this_machine(team)), team, settings)

    @classmethod
    def if_for_this_machine(cls, plan: ModelPlan, team: threads.Team | None) -> BoundPlan | None:
        settings = threads.settings.value
        return cls(plan, team, settings) if plan.machine == threads.this_machine(team) else None

    @property
    def is_outdated(self) -> bool:
        return self._settings != threads.settings.value

    def check_outdated(self) -> None:
        """Once it has declined the arguments that it was made for, which is an error unless a setting has changed."""
        if not self.is_outdated:
            raise MemoryError("the model's tensors are too large for these inputs; feed smaller ones")

    def run(self, *arguments: Any) -> list[np.ndarray] | None:
        """The results, or None if the plan is not for these arguments."""
        results = self.call(*arguments)
        if type(results) is bytes:
            raise self.error(results)
        return results

    def error(self, run: bytes) -> Exception:
        """Why a call gave these bytes."""
        fields = dict(zip(Run.fields, array("q", run), strict=False))
        blame = self.plan.blame[fields["launches_begun"] - 1]
        error: Exception = OverflowError(blame.overflow_message)
        if fields["stop"] != OVERFLOWED:
            allowed = f"from 0 to {fields['choices'] - 1}"
            error = IndexError(f"an index must be {allowed}, but is {fields['bad_index']}; check the model's inputs")
        if blame.nodes:
            error.add_note(f"in {blame.nodes}")
        return error


def _address(words: array) -> int:
    return words.buffer_info()[0]
