"""What generated builtins share: reading Python's objects, and borrowing a workspace."""

from __future__ import annotations

from lowp._cpu.llvm.ir import I8, I32, I64, PTR, Function, Value
from lowp._cpu.llvm.records import WORD, Integer, Pointer, Signature
from lowp._cpu.python import objects
from lowp._cpu.runtime.records import Executable, Run, ThreadPool

PYTHON_FUNCTIONS = [
    "Py_DecRef",
    "Py_IncRef",
    "PyBytes_AsString",
    "PyBytes_FromStringAndSize",
    "PyDict_Size",
    "PyErr_CheckSignals",
    "PyErr_Clear",
    "PyErr_NoMemory",
    "PyErr_Occurred",
    "PyErr_SetObject",
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyList_New",
    "PyList_SetItem",
    "PyLong_AsLongLongAndOverflow",
    "PyMem_RawFree",
    "PyMem_RawMalloc",
    "PyObject_GetItem",
    "PyThread_acquire_lock",
    "PyThread_allocate_lock",
    "PyThread_free_lock",
    "PyThread_release_lock",
    "PyThread_start_new_thread",
    "PyTuple_GetItem",
]
_ALIGNMENT = 128
_SLACK = 4  # a workspace that must grow takes this fraction more, since sizes often grow a little at a time


class Call(Signature, returns=PTR):
    """The signature that CPython calls a METH_FASTCALL builtin with."""

    state: Pointer  # a tuple, whose first item is the bytes of a record
    objects: Pointer
    count: Integer

    def record(self) -> Value:
        return self.code.call("PyBytes_AsString", PTR, self.code.call("PyTuple_GetItem", PTR, self.state, 0))


class NumpyArray:
    """A NumPy array's fields."""

    def __init__(self, pointer: Value) -> None:
        self.pointer = pointer

    @property
    def axes(self) -> Value:
        return (self.pointer + objects.AXES).load(I32).to(I64)

    @property
    def data(self) -> Value:
        return (self.pointer + objects.DATA).load(I64)

    def length(self, axis: Value) -> Value:
        return ((self.pointer + objects.SHAPE).load(PTR) + WORD * axis).load(I64)

    def stride(self, axis: Value) -> Value:
        return ((self.pointer + objects.STRIDES).load(PTR) + WORD * axis).load(I64)

    def lacks(self, flag: int) -> Value:
        return (self.pointer + objects.FLAGS).load(I32) & flag == 0

    def has_other_dtype(self, type_number: Value) -> Value:
        dtype = (self.pointer + objects.DTYPE).load(PTR)
        is_swapped = (dtype + objects.BYTE_ORDER).load(I8) == objects.SWAPPED
        return is_swapped | ((dtype + objects.TYPE_NUMBER).load(I32).to(I64) != type_number)


def type_of(argument: Value) -> Value:
    return (argument + objects.TYPE).load(PTR)


def integer(argument: Value) -> tuple[Value, Value]:
    """A Python int's value, and whether it fits 64 bits."""
    overflowed = argument.code.stack(I32.size)
    return argument.code.call("PyLong_AsLongLongAndOverflow", I64, argument, overflowed), overflowed.load(I32) == 0


def new_array(axes: Value, shape: Value, dtype: Value) -> Value:
    """Allocates a NumPy array. It gives a new reference, or null if that failed."""
    code = dtype.code
    code.call("Py_IncRef", None, dtype)  # NumPy takes this reference
    return code.call("PyArray_Empty", PTR, axes.to(I32), shape, dtype, code.value(0, I32))


class Borrowed:
    """A workspace. The last call's is reused if it is free and large enough. `memory` is null if there is none."""

    def __init__(self, code: Function, executable: Executable, own: Value) -> None:
        self._code = code
        self._executable = executable
        self._own = own
        self._spare = ThreadPool.at(executable.pool).address("spare_workspace")
        memory, size = code.variable(self._spare.atomic("xchg", code.value(0, PTR))), executable.workspace_bytes
        capacity = code.variable(size)
        with code.when(memory != 0), code.when(memory.load(I64) < size):
            capacity.set(size.max(memory.load(I64) + memory.load(I64) // _SLACK))
            code.call("PyMem_RawFree", None, memory)
            memory.set(0)
        with code.when(memory == 0):
            memory.set(code.call("PyMem_RawMalloc", PTR, capacity + _ALIGNMENT + WORD))
            with code.when(memory != 0):
                memory.store(capacity.get())
        self.memory = memory.get()

    @property
    def workspace(self) -> Value:
        address = self.memory.to(I64)
        aligned = self.memory + ((address + WORD).round_up(_ALIGNMENT) - address)
        return (self._own != 0).select(self._own, aligned)

    def run(self) -> Run:
        """Runs the program on the pool. The table of late values must be filled first."""
        run = Run.at(self._code.stack(Run.size))
        run.set(executable=self._executable.pointer, workspace=self.workspace)
        ThreadPool.at(self._executable.pool).execute(run=run.pointer)
        return run

    def give_back(self) -> None:
        displaced = self._spare.atomic("xchg", self.memory)
        with self._code.when(displaced != 0):
            self._code.call("PyMem_RawFree", None, displaced)
