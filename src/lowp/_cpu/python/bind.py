"""From a program to a builtin that runs it: the one place where code is loaded and addresses are taken."""

from __future__ import annotations

import ctypes
import struct
from array import array
from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from lowp._cpu import host, kernels
from lowp._cpu.layout import Layout
from lowp._cpu.llvm import jit
from lowp._cpu.llvm.records import WORD
from lowp._cpu.program import Argument, Code, Late, Number, Program
from lowp._cpu.python import entry, objects
from lowp._cpu.runtime import memory, threads
from lowp._cpu.runtime.link import Image
from lowp._cpu.runtime.records import Executable

Call: TypeAlias = "Callable[..., np.ndarray | None]"

_CYCLES_TO_RELEASE_GIL = 10_000
_METH_FASTCALL = 0x80
_TOO_MANY_BYTES = 2**62
_BAD_INDEX = "an index is negative or past the end of what it selects from; check the model's inputs"


def locate(code: Code, name: str) -> int:
    """The address of a function, compiling its module if need be."""
    return jit.load(code.generator, code.subject, *code.variant)[name]


@cache
def _builtin_maker() -> Callable[[tuple[Any, ...]], Call]:
    objects.check_offsets()
    for name in entry.PYTHON_FUNCTIONS:
        jit.define_symbol(name, host.function_address(getattr(ctypes.pythonapi, name)))
    jit.define_symbol("PyArray_Empty", objects.empty_function())
    jit.define_symbol("lowp_yield", host.yield_function())
    address = locate(Code(entry.entry, kernels.best().isa, (host.architecture(),)), entry.Call.__name__)
    definition = threads.immortal(struct.pack("PPiP", threads.immortal(b"lowp_call\0"), address, _METH_FASTCALL, 0))
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    new_builtin = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    return lambda state: new_builtin(definition, state, None)


def _expected(argument: Late, rows: Number | None) -> list[int]:
    assert isinstance(argument, Argument | Number)
    layout, bounds = (None, argument) if isinstance(argument, Number) else (argument.layout, rows)
    shape: tuple[int, ...]
    if layout is None:
        form, shape, dtype = entry.NUMBER if bounds is argument else entry.TRUSTED, (), np.dtype(np.int8)
    else:
        form, shape, dtype = entry.ROWS if rows else entry.ARRAY, layout.shape + layout.strides, layout.dtype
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
    result, settings, make_builtin = program.result.layout, threads.settings.value, _builtin_maker()
    assert result is not None
    assert program.inputs, "the result is checked beside the first input"
    if max(result.nbytes, *result.strides, 0) >= _TOO_MANY_BYTES:
        raise MemoryError(f"a result of about {result.nbytes:.1e} bytes is too large to allocate")
    image = Image(program, locate)
    if image.threads > 1:
        threads.place_workers()
    workspace = memory.policy.workspace(image.workspace_bytes, image.rooms())
    arguments = program.result, *program.inputs
    expected = [
        word for at, given in enumerate(arguments) for word in _expected(given, program.rows if at < 2 else None)
    ]
    cycles = sum(dispatch.cycles for dispatch in program.dispatches)
    interface = entry.Interface(
        arguments=len(arguments),
        settings=settings,
        releases_gil=image.threads > 1 or cycles > _CYCLES_TO_RELEASE_GIL,
        may_allocate=result.dtype.isnative and result == Layout.contiguous(result.shape, result.dtype),
        has_rows=program.rows is not None,
        own_workspace=0 if workspace is None else workspace.ctypes.data,
        executable_at=entry.Interface.size + WORD * len(expected),
        overflow_message=id(program.overflow_message) if program.overflow_message else 0,
        result_dtype=id(result.dtype),
        overflow_error=id(OverflowError),
        index_message=id(_BAD_INDEX),
        index_error=id(IndexError),
        none=id(None),
        array_type=id(np.ndarray),
        integer_type=id(int),
    )
    executable = Executable(
        pool=threads.POOL,
        team=team.parallel if team else 0,
        threads=image.threads,
        launches=len(program.dispatches),
        arena_at=image.arena_at,
        seats_at=image.seats_at,
        seat_bytes=image.seat_bytes,
        workspace_bytes=image.workspace_bytes,
    )
    data = (array("q", interface.words + expected + executable.words) + image.words).tobytes()
    return make_builtin((data, program.overflow_message, result.dtype, image.arrays, workspace))
