"""`prepare`: weights packed once, for many products."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from lowp import _cpu
from lowp._prepared import Prepared
from lowp._spec import overflow
from lowp._spec.checks import INT16, as_array, check_integers, check_out
from lowp._spec.problem import Problem, check_eight_bit, check_output, check_product, check_weights
from lowp._spec.stages import RAW_SUMS, Stage
from lowp._spec.terms import LayerTerms

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


class Layer(Prepared):
    """A packed `b` with its zero points, bias and output stage. Any number of threads may call it at once."""

    __slots__ = ("__weakref__", "_a_zero_point", "_calls", "_kernel", "_product", "_stage", "_weights")

    def __init__(
        self, b: ArrayLike, a_zero_point: Any, b_zero_point: Any, bias: Any, output: Stage, kernel: str | None
    ) -> None:
        matrix = as_array("b", b)
        check_eight_bit("b", matrix.dtype)
        if matrix.ndim != 2:
            raise ValueError(f"b must be 2-D, (K, N), to be prepared, not of shape {matrix.shape}; matmul takes others")
        self._weights = check_weights(matrix, b_zero_point, bias)
        self._a_zero_point = check_integers("a_zero_point", a_zero_point, INT16).values
        if self._a_zero_point.ndim > 1 and self._a_zero_point.shape[-1] != 1:
            raise ValueError(f"a_zero_point must be a scalar, (M,) or (..., M, 1), not {self._a_zero_point.shape}")
        self._stage = check_output(output, matrix.shape[1])
        self._product = _cpu.PreparedProduct(_cpu.choose_kernel(kernel), self._weights, matrix, self._stage)
        self._kernel, self._calls = kernel, self._product.calls

    def __call__(
        self,
        a: ArrayLike,
        *,
        out: np.ndarray | None = None,
        a_zero_point: ArrayLike | None = None,
        output: Stage | None = None,
        row_scale: ArrayLike | None = None,
    ) -> np.ndarray:
        """The product with `a`. The last three arguments override the layer's own, for this call only."""
        try:
            if a_zero_point is None and output is None and row_scale is None:
                result = self._calls.latest(out, a)
                return self._run(as_array("a", a), out) if result is None else result
            return self._run_overridden(a, out, a_zero_point, output, row_scale)
        except OverflowError:
            overrides = {} if a_zero_point is None else {"a_zero_point": a_zero_point}
            terms = LayerTerms.of_product(np.asarray(a), self._arguments() | overrides)
            raise overflow.in_layer(terms, output or self._stage, np.ndim(a)) from None

    def _run_overridden(self, a: Any, out: Any, a_zero_point: Any, output: Any, row_scale: Any) -> np.ndarray:
        stage = self._stage if output is None else output
        if a_zero_point is None:
            a_zero_point = self._a_zero_point if self._a_zero_point.ndim else self._a_zero_point.item()
        if row_scale is None and (result := self._product.late.repeat(a_zero_point, stage, out, a)) is not None:
            return result
        a = as_array("a", a)
        return self._product.late.run(self._check(a, out, a_zero_point, stage, row_scale), out, a, row_scale=row_scale)

    def _run(self, a: np.ndarray, out: Any) -> np.ndarray:
        if (result := self._calls.repeat(out, a)) is not None:
            return result
        return self._product.run(self._check(a, out, self._a_zero_point, self._stage, None), out, a)

    def _check(self, a: np.ndarray, out: Any, a_zero_point: Any, stage: Any, row_scale: Any) -> Problem:
        problem = check_product(a, self._weights, a_zero_point, stage, row_scale)
        if out is not None:
            check_out(out, problem.sizes.shape, problem.output.dtype)
        return problem

    @property
    def nbytes(self) -> int:
        """The memory that the layer holds."""
        return self._product.nbytes

    def _arguments(self) -> dict[str, Any]:
        return {
            "b": self._product.unpack(),
            "a_zero_point": self._a_zero_point,
            "b_zero_point": self._weights.zero_point.values,
            "bias": self._weights.bias and self._weights.bias.values,
            "output": self._stage,
        }

    def __repr__(self) -> str:
        (k, n), stage = self._weights.shape, self._stage
        return f"<lowp layer: {k}x{n} {self._weights.dtype}, {type(stage).__name__}, {self._product.kernel.name}>"


def prepare(
    b: ArrayLike,
    *,
    a_zero_point: ArrayLike = 0,
    b_zero_point: ArrayLike = 0,
    bias: ArrayLike | None = None,
    output: Stage = RAW_SUMS,
    kernel: str | None = None,
) -> Layer:
    """Packs a 2-D `b` once: `prepare(b, ...)(a)` equals `matmul(a, b, ...)`. The layer copies all that it is given."""
    return Layer(b, a_zero_point, b_zero_point, bias, output, kernel)
