"""`Dense`: a float layer that runs in 8 bits."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from lowp._cpu import isa as isas
from lowp._cpu.call import Call, CallCache
from lowp._cpu.epilogue import Epilogue
from lowp._cpu.layout import Layout
from lowp._cpu.product import Product, as_matrices, result_layout
from lowp._cpu.threads import Team
from lowp._cpu.weights import PackedWeights, WeightTerms
from lowp._prepared import Prepared
from lowp._quantize import quantize
from lowp._spec.checks import FLOATS, Integers, as_array, check_dtype, check_finite
from lowp._spec.problem import Problem, check_output, check_weights, product_sizes
from lowp._spec.stages import Dequantize

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

# Each row gets a zero point of its own while it is packed.
_ANY_ZERO_POINT = Integers(np.zeros((), np.int32), 0, 255)
_FLOATS_ONLY = "; lowp.prepare takes 8-bit values, and other integers need .astype(np.float32)"


class Dense(Prepared):
    """About `x @ w + bias`, in float32, computed in 8 bits.

    `w` (K, N) is quantized once, symmetrically per column. `x` is quantized on each call, asymmetrically
    per row, so a row's result never depends on its batch. A row with NaN or infinity gives a row of NaN.
    """

    __slots__ = ("__weakref__", "_calls", "_epilogue", "_packed", "_terms", "_weights")

    def __init__(self, w: ArrayLike, bias: ArrayLike | None = None) -> None:
        matrix = as_array("w", w)
        check_dtype("w", matrix.dtype, FLOATS, _FLOATS_ONLY)
        if matrix.ndim != 2:
            raise ValueError(f"w must be 2-D, (K, N), not of shape {matrix.shape}")
        quantized = quantize(check_finite("w", matrix), axis=1)
        self._pack(quantized.values, quantized.scale, bias)

    @classmethod
    def _from_quantized(cls, values: np.ndarray, scale: np.ndarray, bias: np.ndarray | None) -> Dense:
        """The layer whose `_arguments` these are."""
        check_dtype("values", values.dtype, [np.dtype(np.int8)])
        if values.ndim != 2:
            raise ValueError(f"values must be 2-D, (K, N), not of shape {values.shape}")
        dense = cls.__new__(cls)
        dense._pack(values, scale, bias)
        return dense

    def _pack(self, values: np.ndarray, scale: np.ndarray, bias: ArrayLike | None) -> None:
        n = values.shape[1]
        float_bias = None if bias is None else check_finite("bias", bias)
        if float_bias is not None and float_bias.shape != (n,):
            raise ValueError(f"bias must have one value per column of w, shape ({n},), not {float_bias.shape}")
        self._weights = check_weights(values, 0, None)
        self._epilogue = Epilogue(check_output(Dequantize(scale, float_bias=float_bias), n))
        self._terms = WeightTerms(self._weights, n, 0)
        self._packed = PackedWeights(isas.choose(None), values[None])
        self._calls = CallCache()

    def __call__(self, x: ArrayLike) -> np.ndarray:
        """The result for float16, float32 or float64 rows `x`, shaped (..., K)."""
        result = self._calls.latest(None, x)
        return self._run(as_array("x", x)) if result is None else result

    def _run(self, x: np.ndarray, team: Team | None = None) -> np.ndarray:
        if (result := self._calls.rerun(None, x, tag=team)) is not None:
            return result
        dtype, k = check_dtype("x", x.dtype, FLOATS, _FLOATS_ONLY), self._weights.shape[0]
        if x.shape[-1:] != (k,):
            raise ValueError(f"x must have shape (..., {k}) to match w of shape {self._weights.shape}, not {x.shape}")
        if not x.dtype.isnative or Layout.of(x).column_stride != dtype.itemsize:
            x = np.ascontiguousarray(x, dtype)
        sizes = product_sizes(x.shape, self._weights.shape)
        problem = Problem(sizes, np.dtype(np.uint8), _ANY_ZERO_POINT, self._weights, self._epilogue.stage, None)

        def build(target: np.ndarray | None) -> Call:
            rows, result = Layout.of(x), result_layout(problem, target)
            product = Product(self._packed.isa, problem, as_matrices(rows, None, result), self._terms, team=team)
            return product.call(result, [rows], self._epilogue, self._packed)

        return self._calls.run(build, None, x, tag=team)

    @property
    def nbytes(self) -> int:
        """The memory that the layer holds."""
        return self._packed.fields.nbytes + self._terms.fields.nbytes + self._epilogue.fields.nbytes

    def _arguments(self) -> dict[str, Any]:
        stage, n = self._epilogue.stage._arguments(), self._weights.shape[1]
        scale, bias = (
            None if stage[name] is None else np.full(n, stage[name], np.float32) for name in ("scale", "float_bias")
        )
        return {"values": self._packed.unpack()[0], "scale": scale, "bias": bias}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self)._from_quantized, tuple(self._arguments().values())

    def __repr__(self) -> str:
        k, n = self._weights.shape
        return f"<lowp.Dense: {k}x{n}, {self._packed.isa.name}>"
