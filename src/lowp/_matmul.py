"""`matmul`, and `explain`, which runs the same checks and makes the same plan."""

from __future__ import annotations

import os
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from lowp import _cpu
from lowp._cache import Cache
from lowp._spec import overflow
from lowp._spec.checks import as_array, check_out
from lowp._spec.problem import Spec, as_operand, check_matmul
from lowp._spec.stages import RAW_SUMS, Stage

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_MOST_REMEMBERED_WEIGHTS = 64
_MOST_REMEMBERED_COLUMNS, _MOST_REMEMBERED_BYTES = 1 << 14, 1 << 18
_checked_weights: Cache[Hashable, _cpu.LateProduct] = Cache(_MOST_REMEMBERED_WEIGHTS)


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

    `a` is int8, uint8 or int16 and `b` is 8-bit, shaped as for np.matmul. To use one `b` many times, see `prepare`.
    """
    left = a if type(a) is np.ndarray else as_array("a", a)
    right = b if type(b) is np.ndarray else as_array("b", b)
    # Checking takes longer than a small product, so a zero point and a bias that were seen before skip it.
    choice = os.environ.get("LOWP_KERNEL") if kernel is None else (_snapshot(kernel),)
    zero_point = b_zero_point if type(b_zero_point) is int else _snapshot(b_zero_point)
    key = right.shape, right.dtype, zero_point, None if bias is None else _snapshot(bias), choice
    product = _checked_weights.get(key)
    try:
        if product and (result := product.repeat(a_zero_point, output, out, left, right)) is not None:
            return result
    except OverflowError:
        raise overflow.in_matmul(
            check_matmul(left, right, a_zero_point, b_zero_point, bias, output), left, right
        ) from None

    problem, chosen = check_matmul(left, right, a_zero_point, b_zero_point, bias, output), _cpu.choose_kernel(kernel)
    if out is not None:
        check_out(out, problem.sizes.shape, output.dtype)
    if product is None:
        product = _cpu.LateProduct(chosen, problem.weights, problem.sizes.n)
        if product.nbytes <= _MOST_REMEMBERED_BYTES and object not in map(type, key):
            _checked_weights.keep(key, product)
    try:
        return product.run(problem, out, left, right)
    except OverflowError:
        raise overflow.in_matmul(problem, left, right) from None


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
    problem, chosen = check_matmul(left, right, a_zero_point, b_zero_point, bias, output), _cpu.choose_kernel(kernel)
    if out is not None:
        check_out(out, problem.sizes.shape, output.dtype)
    explained = _cpu.LateProduct(chosen, problem.weights, problem.sizes.n).explain(problem, out, left, right)
    return Plan(problem.sizes.shape, output.dtype, chosen.name, *explained)
