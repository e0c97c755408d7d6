"""`prepare`: weights packed once, for many products."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from lowp._cpu import isa as isas
from lowp._cpu.call import Call, CallCache, run
from lowp._cpu.epilogue import Epilogue
from lowp._cpu.layout import Layout
from lowp._cpu.product import Product, as_matrices, result_layout
from lowp._cpu.weights import PackedWeights, WeightTerms, flip_shift
from lowp._prepared import Prepared
from lowp._spec.checks import INT16, as_array, check_integers, check_out
from lowp._spec.problem import check_eight_bit, check_output, check_product, check_weights
from lowp._spec.stages import RAW_SUMS, Stage

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


class Layer(Prepared):
    """A packed `b` with its zero points, bias and output stage. Any number of threads may call it at once."""

    __slots__ = ("__weakref__", "_a_zero_point", "_calls", "_epilogue", "_kernel", "_packed", "_terms", "_weights")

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
        self._epilogue = Epilogue(check_output(output, matrix.shape[1]))
        self._terms = WeightTerms(self._weights, matrix.shape[1], flip_shift(matrix.dtype, False))
        self._packed = PackedWeights(isas.choose(kernel), matrix[None])
        self._kernel, self._calls = kernel, CallCache()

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
        if a_zero_point is None and output is None and row_scale is None:
            result = self._calls.latest(out, a)
            if result is not None:
                return result
        return self._check_and_run(as_array("a", a), out, a_zero_point, output, row_scale)

    def _check_and_run(self, a: np.ndarray, out: Any, a_zero_point: Any, output: Any, row_scale: Any) -> np.ndarray:
        as_prepared = a_zero_point is None and output is None and row_scale is None
        if as_prepared and (result := self._calls.rerun(out, a)) is not None:
            return result
        zero_point = self._a_zero_point if a_zero_point is None else a_zero_point
        problem = check_product(
            a, self._weights, zero_point, self._epilogue.stage if output is None else output, row_scale
        )
        if out is not None:
            check_out(out, problem.sizes.shape, problem.output.dtype)
        epilogue = self._epilogue if output is None else Epilogue(output)

        def build(target: np.ndarray | None) -> Call:
            left, result = Layout.of(a), result_layout(problem, target)
            product = Product(self._packed.isa, problem, as_matrices(left, None, result), self._terms)
            return product.call(result, [left], epilogue, self._packed)

        return self._calls.run(build, out, a) if as_prepared else run(build, out, a)

    @property
    def nbytes(self) -> int:
        """The memory that the layer holds."""
        return self._packed.fields.nbytes + self._terms.fields.nbytes + self._epilogue.fields.nbytes

    def _arguments(self) -> dict[str, Any]:
        return {
            "b": self._packed.unpack()[0],
            "a_zero_point": self._a_zero_point,
            "b_zero_point": self._weights.zero_point.values,
            "bias": self._weights.bias and self._weights.bias.values,
            "output": self._epilogue.stage,
        }

    def __repr__(self) -> str:
        (k, n), stage = self._weights.shape, self._epilogue.stage
        return f"<lowp layer: {k}x{n} {self._weights.dtype}, {type(stage).__name__}, {self._packed.isa.name}>"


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
