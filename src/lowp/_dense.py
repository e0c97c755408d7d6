"""`Dense`: a float layer that runs in 8 bits."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from lowp import _cpu
from lowp._float_mode import in_default_float_mode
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

    __slots__ = ("__weakref__", "_calls", "_product", "_stage", "_weights")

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
        self._stage = check_output(Dequantize(scale, float_bias=float_bias), n)
        self._product = _cpu.PreparedProduct(_cpu.choose_kernel(None), self._weights, values, self._stage)
        self._calls = self._product.calls

    def __call__(self, x: ArrayLike) -> np.ndarray:
        """The result for float16, float32 or float64 rows `x`, shaped (..., K)."""
        result = self._calls.latest(None, x)
        return self._run(as_array("x", x)) if result is None else result

    def _run(self, x: np.ndarray, team: _cpu.Team | None = None) -> np.ndarray:
        calls = self._product.calls_by_team[team] if team else self._calls
        if (result := calls.repeat(None, x)) is not None:
            return result
        check_dtype("x", x.dtype, FLOATS, _FLOATS_ONLY)
        k = self._weights.shape[0]
        if x.shape[-1:] != (k,):
            raise ValueError(f"x must have shape (..., {k}) to match w of shape {self._weights.shape}, not {x.shape}")
        sizes = product_sizes(x.shape, self._weights.shape)
        problem = Problem(sizes, np.dtype(np.uint8), _ANY_ZERO_POINT, self._weights, self._stage, None)
        return self._product.run(problem, None, x, team)

    @property
    def nbytes(self) -> int:
        """The memory that the layer holds."""
        return self._product.nbytes

    @in_default_float_mode
    def _arguments(self) -> dict[str, Any]:
        stage, n = self._stage._arguments(), self._weights.shape[1]
        scale, bias = (
            None if stage[name] is None else np.full(n, stage[name], np.float32) for name in ("scale", "float_bias")
        )
        return {"values": self._product.unpack(), "scale": scale, "bias": bias}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self)._from_quantized, tuple(self._arguments().values())

    def __repr__(self) -> str:
        k, n = self._weights.shape
        return f"<lowp.Dense: {k}x{n}, {self._product.kernel.name}>"
