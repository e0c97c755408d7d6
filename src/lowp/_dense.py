"""`Dense`: a float layer that runs in 8 bits or fewer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from lowp import _cpu
from lowp._blocks.fit import fit_blocks
from lowp._blocks.weights import BlockWeights
from lowp._float_mode import in_default_float_mode
from lowp._prepared import Prepared
from lowp._quantize import quantize
from lowp._spec.blocks import RUN, BlockArrays, check_block_size
from lowp._spec.checks import FLOATS, Integers, as_array, check_dtype, check_finite, check_integer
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

    With `BlockWeights`, fewer `bits` or a `block_size`, each block of `w` along K has a scale of its own, and so has
    each run of 32 values of `x`.
    """

    __slots__ = ("__weakref__", "_calls", "_product", "_shape", "_stage", "_weights")
    _shape: tuple[int, ...]
    _product: _cpu.PreparedProduct | _cpu.PreparedBlocks

    def __init__(
        self,
        w: ArrayLike | BlockWeights,
        bias: ArrayLike | None = None,
        *,
        bits: int = 8,
        block_size: int | None = None,
    ) -> None:
        bits = check_integer("bits", bits, (2, 8))
        in_blocks = bits < 8 or block_size is not None
        if isinstance(w, BlockWeights):
            if in_blocks:
                raise ValueError(f"bits and block_size are for quantizing floats; leave them out, since w is {w!r}")
            self._pack_blocks(w._arrays, bias)
            return
        matrix = as_array("w", w)
        check_dtype("w", matrix.dtype, FLOATS, _FLOATS_ONLY)
        if matrix.ndim != 2:
            raise ValueError(f"w must be 2-D, (K, N), not of shape {matrix.shape}")
        if in_blocks:
            self._pack_blocks(
                fit_blocks(matrix, bits, RUN if block_size is None else check_block_size(block_size)), bias
            )
        else:
            quantized = quantize(check_finite("w", matrix), axis=1)
            self._pack(quantized.values, quantized.scale, bias)

    @classmethod
    def _from_blocks(cls, bias: np.ndarray | None, *arrays: Any) -> Dense:
        """The layer whose `_arguments` these are, if it `_has_blocks`."""
        dense = cls.__new__(cls)
        dense._pack_blocks(BlockArrays(*arrays).checked(), bias)
        return dense

    def _pack_blocks(self, weights: BlockArrays, bias: ArrayLike | None) -> None:
        self._product = _cpu.PreparedBlocks(_cpu.choose_kernel(None), weights, _check_bias(bias, weights.shape[1]))
        self._shape, self._calls = weights.shape, self._product.calls

    @property
    def _has_blocks(self) -> bool:
        return isinstance(self._product, _cpu.PreparedBlocks)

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
        self._shape, float_bias = values.shape, _check_bias(bias, n)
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
        k = self._shape[0]
        if x.shape[-1:] != (k,):
            raise ValueError(f"x must have shape (..., {k}) to match w of shape {self._shape}, not {x.shape}")
        if isinstance(self._product, _cpu.PreparedBlocks):
            return self._product.run(x, team)
        sizes = product_sizes(x.shape, self._weights.shape)
        problem = Problem(sizes, np.dtype(np.uint8), _ANY_ZERO_POINT, self._weights, self._stage, None)
        return self._product.run(problem, None, x, team)

    @property
    def nbytes(self) -> int:
        """The memory that the layer holds."""
        return self._product.nbytes

    @in_default_float_mode
    def _arguments(self) -> dict[str, Any]:
        if isinstance(self._product, _cpu.PreparedBlocks):
            weights, float_bias = self._product.unpack()
            return {"bias": float_bias, **weights._asdict()}
        stage, n = self._stage._arguments(), self._weights.shape[1]
        scale, bias = (
            None if stage[name] is None else np.full(n, stage[name], np.float32) for name in ("scale", "float_bias")
        )
        return {"values": self._product.unpack(), "scale": scale, "bias": bias}

    def __reduce__(self) -> tuple[Any, ...]:
        build = type(self)._from_blocks if self._has_blocks else type(self)._from_quantized
        return build, tuple(self._arguments().values())

    def __repr__(self) -> str:
        (k, n), blocks = self._shape, ""
        if isinstance(self._product, _cpu.PreparedBlocks):
            blocks = f"{self._product.panels.format.bits} bits in blocks of {self._product.panels.block_size}, "
        return f"<lowp.Dense: {k}x{n}, {blocks}{self._product.kernel.name}>"


def _check_bias(bias: ArrayLike | None, n: int) -> np.ndarray | None:
    checked = None if bias is None else check_finite("bias", bias)
    if checked is not None and checked.shape != (n,):
        raise ValueError(f"bias must have one value per column of w, shape ({n},), not {checked.shape}")
    return checked
