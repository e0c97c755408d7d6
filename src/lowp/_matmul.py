"""`matmul`, and `explain`, which runs the same checks and makes the same plan."""

from __future__ import annotations

import os
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lowp._cpu import isa as isas
from lowp._cpu.call import Call, run
from lowp._cpu.epilogue import Epilogue
from lowp._cpu.layout import Layout
from lowp._cpu.product import Product, as_matrices, result_layout
from lowp._cpu.weights import WeightTerms, flip_shift
from lowp._spec.checks import as_array, check_out
from lowp._spec.problem import Problem, Spec, as_operand, check_matmul
from lowp._spec.stages import RAW_SUMS, Stage

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_MOST_REMEMBERED_CALLS = 64
_MOST_REMEMBERED_COLUMNS = 1 << 14


class _Remembered(NamedTuple):
    """A call that was built for a key, and the rest of what it was built from."""

    call: Call
    output: Stage
    options: tuple[Any, ...]


_remembered: dict[Hashable, _Remembered] = {}


def _plan(isa: isas.Isa, problem: Problem, a: Layout, b: Layout, out: Layout) -> Product:
    terms = WeightTerms(problem.weights, problem.sizes.n, flip_shift(b.dtype, False))
    return Product(isa, problem, as_matrices(a, b, out), terms)


def _snapshot(value: object) -> object:
    """Something equal only for equal arguments, or else equal to nothing."""
    if value is None or type(value) is int or type(value) is str:
        return value
    if (type(value) is np.ndarray or isinstance(value, np.integer)) and value.size <= _MOST_REMEMBERED_COLUMNS:
        return (value.dtype, value.shape, value.tobytes()) if value.dtype.kind in "iu" else object()
    return object()


def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    a_zero_point: ArrayLike = 0,
    b_zero_point: ArrayLike = 0,
    bias: ArrayLike | None = None,
    output: Stage = RAW_SUMS,
    out: np.ndarray | None = None,
    kernel: str | None = None,
) -> np.ndarray:
    """`output` applied to the exact `(a - a_zero_point) @ (b - b_zero_point) + bias`.

    `a` and `b` are int8 or uint8, shaped as for np.matmul. To use one `b` many times, see `prepare`.
    """
    left = a if type(a) is np.ndarray else as_array("a", a)
    right = b if type(b) is np.ndarray else as_array("b", b)
    # Checking and planning take longer than a small product, so a repeat of an earlier call skips both.
    key = left.shape, right.shape, left.dtype, right.dtype, right.strides
    choice = os.environ.get("LOWP_KERNEL") if kernel is None else (_snapshot(kernel),)
    options = _snapshot(a_zero_point), _snapshot(b_zero_point), _snapshot(bias), choice
    known = _remembered.get(key)
    if known and known.options == options and known.output == output:
        result = known.call(out, left, right)
        if result is not None:
            return result

    problem, isa = check_matmul(left, right, a_zero_point, b_zero_point, bias, output), isas.choose(kernel)
    if out is not None:
        check_out(out, problem.sizes.shape, output.dtype)

    def build(target: np.ndarray | None) -> Call:
        inputs, result = (Layout.of(left), Layout.of(right)), result_layout(problem, target)
        call = _plan(isa, problem, *inputs, result).call(result, inputs, Epilogue(output))
        arrays = problem.a_zero_point.values, problem.weights.zero_point.values, problem.row_scale
        if max(problem.sizes.n, *map(np.size, arrays)) <= _MOST_REMEMBERED_COLUMNS:  # type: ignore[arg-type]
            if len(_remembered) >= _MOST_REMEMBERED_CALLS:
                _remembered.clear()
            _remembered[key] = _Remembered(call, output, options)
        return call

    return run(build, out, left, right)


@dataclass(frozen=True)
class Plan:
    """How `matmul` would run. `workspace_bytes` is all that it needs beyond its inputs and its result."""

    shape: tuple[int, ...]
    dtype: np.dtype
    kernel: str
    threads: int
    workspace_bytes: int
    _details: tuple[tuple[str, str], ...] = field(repr=False)

    def __str__(self) -> str:
        rows = [
            ("result", f"{self.shape} {self.dtype}"),
            ("kernel", self.kernel),
            *self._details,
            ("threads", self.threads),
            ("workspace", f"{self.workspace_bytes:,} bytes"),
        ]
        return "\n".join(f"{name:10} {value}" for name, value in rows)


def explain(
    a: ArrayLike | Spec,
    b: ArrayLike | Spec,
    *,
    a_zero_point: ArrayLike = 0,
    b_zero_point: ArrayLike = 0,
    bias: ArrayLike | None = None,
    output: Stage = RAW_SUMS,
    out: np.ndarray | None = None,
    kernel: str | None = None,
) -> Plan:
    """What `matmul` would do with these arguments, or the error it would raise. Nothing is read or compiled."""
    left, right = as_operand("a", a), as_operand("b", b)
    problem, isa = check_matmul(left, right, a_zero_point, b_zero_point, bias, output), isas.choose(kernel)
    via_temporary = False
    if out is not None:
        check_out(out, problem.sizes.shape, output.dtype)
        overlaps = any(np.may_share_memory(out, x) for x in (left, right) if not isinstance(x, Spec))
        via_temporary = overlaps or problem.may_overflow or not out.dtype.isnative
    result = result_layout(problem, None if via_temporary else out)
    product = _plan(isa, problem, Layout.of(left), Layout.of(right), result)
    shape, schedule = product.shape, product.schedule
    blocks = f"{schedule.tasks} of up to {schedule.fields['block_rows']} x {schedule.fields['block_columns']}"
    details = (
        ("products", f"{shape.matrices} of {shape.m} x {shape.k} x {shape.n}"),
        ("sums", f"{64 if shape.wide else 32}-bit{', checked for overflow' if problem.may_overflow else ''}"),
        ("b", "read in place" if product.streams_b else "packed block by block"),
        ("blocks", blocks),
    )
    workspace = schedule.workspace_bytes + product.vector_bytes + (result.nbytes if via_temporary else 0)
    return Plan(result.shape, result.dtype, isa.name, schedule.threads, workspace, details)
