"""A planned job as a Python callable (see `codegen/entry.py`), and how one is used and reused."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from lowp._cpu import host, jit, threads
from lowp._cpu.codegen.entry import PYTHON_FUNCTIONS, entry
from lowp._cpu.isa import usable
from lowp._cpu.layout import Layout
from lowp._cpu.records import BatchAxis, Job, Launch, Signature
from lowp._cpu.schedule import Schedule

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

Call: TypeAlias = "Callable[..., np.ndarray | None]"

VECTOR_PADDING = 64  # the most columns that a kernel loads at once
_CYCLES_TO_RELEASE_GIL = 10_000
_CYCLES_PER_SIGNAL_CHECK = 30_000_000
_METH_FASTCALL = 0x80
_MOST_REMEMBERED_CALLS = 64


def aligned_empty(size: int, dtype: DTypeLike = np.int8) -> np.ndarray:
    """An array that starts on a cache line."""
    nbytes = size * np.dtype(dtype).itemsize
    raw = np.empty(nbytes + 63, np.int8)
    start = -raw.ctypes.data % 64
    return raw[start : start + nbytes].view(dtype)


class Fields:
    """Some of a `Job`'s fields, and the arrays that they point into."""

    def __init__(self, **values: int) -> None:
        self.values = values
        self.arrays: list[np.ndarray] = []

    def set(self, **values: int) -> None:
        self.values.update(values)

    def include(self, other: Fields) -> None:
        self.values.update(other.values)
        self.arrays += other.arrays

    def point(self, name: str, array: np.ndarray) -> None:
        self.values[name] = array.ctypes.data
        self.arrays.append(array)

    def columns(self, name: str, values: Any, dtype: type) -> None:
        """Points `name` at a padded copy of a scalar or of per-column values."""
        if isinstance(values, np.ndarray) and values.ndim:
            padded = aligned_empty(values.size + VECTOR_PADDING, dtype)
            padded[: values.size], padded[values.size :] = values.ravel(), 0
            self.values[f"{name}_step"] = padded.itemsize
        else:
            padded = aligned_empty(VECTOR_PADDING, dtype)
            padded[:] = values
        self.point(name, padded)

    def batch(self, axes: Sequence[Mapping[str, int]]) -> None:
        if axes:
            self.point("batch_axes", np.frombuffer(b"".join(BatchAxis.pack(**axis) for axis in axes), np.int64))
            self.values["batch_axis_count"] = len(axes)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)


@cache
def _make_builtin() -> Callable[[tuple[Any, ...]], Call]:
    for name in PYTHON_FUNCTIONS:
        jit.define_symbol(name, host.function_address(getattr(ctypes.pythonapi, name)))
    jit.define_symbol("lowp_yield", host.yield_function())
    address = jit.load(entry, next(iter(usable().values())))["call"]
    # A PyMethodDef, followed by the name that it points to. Never freed, like the code.
    malloc = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("PyMem_RawMalloc", ctypes.pythonapi))
    definition = malloc(64)
    ctypes.memmove(definition, struct.pack("PPiP32s", definition + 32, address, _METH_FASTCALL, 0, b"lowp_call"), 64)
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    new_builtin = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    return lambda state: new_builtin(definition, state, None)


def _signature(layout: Layout) -> bytes:
    first, end = layout.span
    head = Signature.pack(type_number=layout.dtype.num, axes=len(layout.shape), first_byte=first, end_byte=end)
    return head + struct.pack(f"{2 * len(layout.shape)}q", *layout.shape, *layout.strides)


def make_call(
    task: int,
    schedule: Schedule,
    fields: Fields,
    out: Layout,
    inputs: Sequence[Layout],
    *,
    overflow_message: str | None = None,
    team: threads.Team | None = None,
) -> Call:
    """`overflow_message` is given if the job can overflow; it then writes only to results of its own."""
    if max(out.nbytes, *out.strides, 0) >= 2**62:
        raise MemoryError(f"a result of shape {out.shape} and dtype {out.dtype} is too large to allocate")
    signatures = b"".join(map(_signature, (out, *inputs)))
    polls = schedule.tasks * schedule.fields["slices"]
    launch = Launch.pack(
        pool=threads.POOL,
        settings=threads.settings.value,
        task=task,
        tasks=schedule.tasks,
        threads=schedule.threads,
        team=team.parallel if team else 0,
        scratch_bytes=schedule.scratch_bytes,
        releases_gil=schedule.threads > 1 or schedule.cycles > _CYCLES_TO_RELEASE_GIL,
        polls_per_check=max(1, _CYCLES_PER_SIGNAL_CHECK * polls // max(schedule.cycles, 1)),
        may_fail=overflow_message is not None,
        may_allocate=out.dtype.isnative and out == Layout.contiguous(out.shape, out.dtype),
        job_offset=Launch.size + len(signatures),
    )
    job = Job.pack(**(schedule.fields | fields.values))
    allocate = partial(np.empty, out.shape, out.dtype)
    return _make_builtin()((launch + signatures + job, allocate, overflow_message, fields.arrays))


def decline(out: object, *inputs: object) -> None:
    """The call for a job that cannot be done as asked."""


def run(build: Callable[[np.ndarray | None], Call], out: np.ndarray | None, *inputs: np.ndarray) -> np.ndarray:
    """Runs the call that `build(out)` gives; if that cannot safely write to `out`, goes through a new array."""
    if out is not None:
        target = np.asarray(out)
        if build(target)(target, *inputs) is None:
            target[...] = run(build, None, *inputs)
        return out
    while True:
        settings = threads.settings.value
        result = build(None)(None, *inputs)
        if result is not None:
            return result
        if settings == threads.settings.value:
            raise RuntimeError("an operand's shape or dtype was changed during the call")


class CallCache:
    """The calls that a layer has built, by their arrays' layouts and a tag. `latest` is the last one untagged."""

    def __init__(self) -> None:
        self.latest: Call = decline
        self._calls: dict[Hashable, Call] = {}

    def run(
        self, build: Callable[[np.ndarray | None], Call], out: np.ndarray | None, a: np.ndarray, *, tag: Hashable = None
    ) -> np.ndarray:
        def remembered(target: np.ndarray | None) -> Call:
            call = self._calls.get(key := self._key(a, target, tag))
            if call is None:
                if len(self._calls) >= _MOST_REMEMBERED_CALLS:
                    self._calls = {}
                call = self._calls[key] = build(target)
            return self._use(call, tag)

        return run(remembered, out, a)

    def rerun(self, out: object, a: object, *, tag: Hashable = None) -> np.ndarray | None:
        """The result, if a call for arrays just like these has been built and so they need no checking."""
        if type(a) is not np.ndarray or not (out is None or type(out) is np.ndarray):
            return None
        return self._use(self._calls.get(self._key(a, out, tag), decline), tag)(out, a)

    def _use(self, call: Call, tag: Hashable) -> Call:
        if tag is None:
            self.latest = call
        return call

    @staticmethod
    def _key(a: np.ndarray, out: np.ndarray | None, tag: Hashable) -> Hashable:
        return a.shape, a.strides, a.dtype, None if out is None else out.strides, tag, threads.settings.value
