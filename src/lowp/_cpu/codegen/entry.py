"""The door from Python: a CPython builtin that checks its arrays against a launch, then runs the job.

`call(out, *inputs)` gives the result, allocating it if `out` is None. It gives None, having done nothing,
if an array is not as planned or `out` is not safe to write. Its `self` is a tuple that begins with the
launch's bytes, a function that allocates a result, and the message of an OverflowError.
"""

from __future__ import annotations

import sys
from collections.abc import Callable

from lowp._cpu.codegen.pool import pool_functions
from lowp._cpu.ir import BOOL, I8, I32, I64, PTR, Function, Module, Value
from lowp._cpu.isa import Isa
from lowp._cpu.records import FORKED, OVERFLOWED, Launch, Pool, Run, Signature

PYTHON_FUNCTIONS = [
    "Py_DecRef",
    "Py_IncRef",
    "PyBytes_AsString",
    "PyErr_CheckSignals",
    "PyErr_NoMemory",
    "PyErr_Occurred",
    "PyErr_SetObject",
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyMem_RawFree",
    "PyMem_RawMalloc",
    "PyObject_CallNoArgs",
    "PyThread_acquire_lock",
    "PyThread_allocate_lock",
    "PyThread_free_lock",
    "PyThread_release_lock",
    "PyThread_start_new_thread",
    "PyTuple_GetItem",
]

# Byte offsets in NumPy's PyArrayObject and PyArray_Descr, which its ABI fixes for versions 1 and 2.
_HEAD = object.__basicsize__
_TYPE, _DATA, _AXES, _SHAPE, _STRIDES, _DTYPE, _FLAGS = (_HEAD + offset for offset in (-8, 0, 8, 16, 24, 40, 48))
_BYTE_ORDER, _TYPE_NUMBER = _HEAD + 10, _HEAD + 12
_WRITEABLE = 0x400
_SWAPPED = ord(">" if sys.byteorder == "little" else "<")
_ALIGNMENT = 128


def _matches(module: Module) -> Function:
    code = module.function("matches", [PTR, PTR, PTR], BOOL)
    pool, signature, array = Pool(code.arguments[0]), Signature(code.arguments[1]), code.arguments[2]

    def refuse_if(condition: Value) -> None:
        with code.when(condition):
            code.leave(0)

    refuse_if((array + _TYPE).load(PTR) != pool.array_type)
    dtype = (array + _DTYPE).load(PTR)
    refuse_if((dtype + _TYPE_NUMBER).load(I32).to(I64) != signature.type_number)
    refuse_if((dtype + _BYTE_ORDER).load(I8) == _SWAPPED)
    refuse_if((array + _AXES).load(I32).to(I64) != signature.axes)
    shape = signature.pointer + Signature.size
    strides = shape + 8 * signature.axes
    with code.loop(0, 8 * signature.axes, 8) as axis:
        length = (shape + axis).load(I64)
        refuse_if(((array + _SHAPE).load(PTR) + axis).load(I64) != length)
        moves = (length > 1) & (signature.end_byte != signature.first_byte)
        refuse_if(moves & (((array + _STRIDES).load(PTR) + axis).load(I64) != (strides + axis).load(I64)))
    code.leave(1)
    return code


def _next(signature: Signature) -> Value:
    return signature.pointer + Signature.size + 16 * signature.axes


def _span(signature: Signature, array: Value) -> tuple[Value, Value]:
    data = (array + _DATA).load(I64)
    return data + signature.first_byte, data + signature.end_byte


def _borrow_workspace(code: Function, pool: Pool, size: Value) -> Value:
    """Memory that starts with its own capacity, or null. The last call's is reused if it is free and large enough."""
    memory = code.variable(pool.address("spare_workspace").atomic("xchg", code.value(0, PTR)))
    with code.when(memory != 0), code.when(memory.load(I64) < size):
        code.call("PyMem_RawFree", None, memory)
        memory.set(0)
    with code.when(memory == 0):
        memory.set(code.call("PyMem_RawMalloc", PTR, size + _ALIGNMENT + 8))
        with code.when(memory != 0):
            memory.store(size)
    return memory.get()


def _return_workspace(code: Function, pool: Pool, memory: Value) -> None:
    displaced = pool.address("spare_workspace").atomic("xchg", memory)
    with code.when(displaced != 0):
        code.call("PyMem_RawFree", None, displaced)


def _check_arrays(code: Function, matches: Function, launch: Launch, run: Run, decline_if: Callable) -> None:
    _, arguments, count = code.arguments
    pool, out = Pool(launch.pool), arguments.load(PTR)
    out_signature = Signature(launch.pointer + Launch.size)
    decline_if(launch.settings != pool.settings)
    decline_if((out == pool.none) & (launch.may_allocate == 0))
    with code.when(out != pool.none):
        decline_if(~code.call(matches, BOOL, pool.pointer, out_signature.pointer, out))
        decline_if((launch.may_fail != 0) | ((out + _FLAGS).load(I32) & _WRITEABLE == 0))
    cursor = code.variable(_next(out_signature))
    with code.loop(1, count) as index:
        signature, array = Signature(cursor.get()), (arguments + 8 * index).load(PTR)
        decline_if(~code.call(matches, BOOL, pool.pointer, signature.pointer, array))
        with code.when(out != pool.none):
            (first, end), (out_first, out_end) = _span(signature, array), _span(out_signature, out)
            decline_if((first < out_end) & (out_first < end))
        (run.address("out") + 8 * index).store((array + _DATA).load(PTR))
        cursor.set(_next(signature))


def entry(module: Module, isa: Isa) -> None:
    matches, threads = _matches(module), pool_functions(module, isa)
    code = module.function("call", [PTR, PTR, I64], PTR)
    state, arguments, _ = code.arguments
    launch = Launch(code.call("PyBytes_AsString", PTR, code.call("PyTuple_GetItem", PTR, state, 0)))
    pool, run = Pool(launch.pool), Run(code.stack(Run.size))

    def decline_if(condition: Value) -> None:
        with code.when(condition):
            code.call("Py_IncRef", None, pool.none)
            code.leave(pool.none)

    run.set(a=0, b=0)
    _check_arrays(code, matches, launch, run, decline_if)
    result = code.variable(arguments.load(PTR))
    allocate, reuse = code.either(result == pool.none)
    with allocate:
        result.set(code.call("PyObject_CallNoArgs", PTR, code.call("PyTuple_GetItem", PTR, state, 1)))
        with code.when(result == 0):
            code.leave(0)
    with reuse:
        code.call("Py_IncRef", None, result)

    memory = _borrow_workspace(code, pool, launch.threads * launch.scratch_bytes)
    with code.when(memory == 0):
        code.call("Py_DecRef", None, result)
        code.leave(code.call("PyErr_NoMemory", PTR))
    run.workspace = memory + (8 + (-(memory.to(I64) + 8) & _ALIGNMENT - 1))
    run.launch, run.job = launch.pointer, launch.pointer + launch.job_offset
    run.out, run.poll = (result + _DATA).load(PTR), code.value(threads.poll)

    with code.repeat() as stop_if:  # again only in a child that a signal handler forked, whose workers are gone
        run.set(stop=0, thread_state=0, forks=pool.forks)
        helpers = code.variable(0)
        with code.when((launch.threads > 1) & (launch.team == 0)):
            helpers.set(code.call(threads.hire, I64, pool.pointer, launch.threads - 1))
        with code.when(launch.releases_gil != 0):
            run.thread_state = code.call("PyEval_SaveThread", PTR)
        code.call(threads.share, None, run.pointer, helpers)
        with code.when(launch.releases_gil != 0):
            code.call("PyEval_RestoreThread", None, run.thread_state)
        stop_if(run.stop != FORKED)
    _return_workspace(code, pool, memory)

    with code.when(run.stop != 0):
        code.call("Py_DecRef", None, result)
        with code.when((run.stop == OVERFLOWED) & (code.call("PyErr_Occurred", PTR) == 0)):
            code.call("PyErr_SetObject", None, pool.overflow_error, code.call("PyTuple_GetItem", PTR, state, 2))
        code.leave(0)
    code.leave(result)
