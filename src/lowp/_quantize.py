"""`quantize`: floats to 8-bit codes, with ONNX's arithmetic."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from lowp._float_mode import in_default_float_mode
from lowp._spec.checks import EIGHT_BIT, as_array, check_dtype, check_finite, check_integer, check_integers, limits

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike


@dataclass(frozen=True, eq=False)
class Quantized:
    """Codes that stand for `(values - zero_point) * scale`. The last two are scalars, or 1-D along `axis`."""

    values: np.ndarray
    scale: Any
    zero_point: Any
    axis: int | None

    @in_default_float_mode
    def dequantize(self) -> np.ndarray:
        """The float32 values that the codes stand for."""
        scale, zero_point = (_along(x, self.axis, self.values.ndim) for x in (self.scale, self.zero_point))
        return np.asarray((self.values.astype(np.float32) - zero_point.astype(np.float32)) * scale)


def _along(values: np.ndarray, axis: int | None, axes: int) -> np.ndarray:
    return values if axis is None else values.reshape(-1, *[1] * (axes - 1 - axis))


def _fit(name: str, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if values.size != 1 and values.shape != shape:
        wanted = f"a scalar or of shape {shape}" if shape else "a scalar unless axis is given"
        raise ValueError(f"{name} must be {wanted}, not of shape {values.shape}")
    return np.broadcast_to(values.reshape(()) if values.size == 1 else values, shape).copy()


def _choose(x: np.ndarray, dtype: np.dtype, axis: int | None, symmetric: bool) -> tuple[np.ndarray, np.ndarray]:
    """The scale and zero point that cover each slice's range, widened to include 0."""
    others = tuple(index for index in range(x.ndim) if index != axis)
    low, high = x.min(others, initial=0), x.max(others, initial=0)
    least, most = limits(dtype)
    if symmetric:
        scale = np.maximum(-low, high) / np.float32(127)
    else:
        scale = (high - low) / np.float32(255)
        scale = np.where(np.isinf(scale), (high.astype(np.float64) - low) / 255, scale)
    scale = np.where(scale == 0, 1, scale).astype(np.float32)
    zero_point = np.full(scale.shape, least + 128) if symmetric else np.clip(np.rint(-low / scale) + least, least, most)
    return scale, np.asarray(zero_point).astype(dtype)


@in_default_float_mode
def quantize(
    x: ArrayLike,
    *,
    dtype: DTypeLike = np.int8,
    axis: int | None = None,
    symmetric: bool = True,
    scale: ArrayLike | None = None,
    zero_point: ArrayLike | None = None,
) -> Quantized:
    """`rint(x / scale) + zero_point` in float32, saturated to `dtype`, as ONNX QuantizeLinear computes it.

    Without `scale`, it is chosen to cover `x`: about zero if `symmetric`, else as DynamicQuantizeLinear does.
    With `axis`, there is one scale and zero point for each index along it.
    """
    codes = check_dtype("dtype", dtype, EIGHT_BIT)
    given = as_array("x", x)
    if axis is not None:
        axis = check_integer("axis", axis, (-given.ndim, given.ndim - 1)) % given.ndim
    if not isinstance(symmetric, bool | np.bool_):
        raise TypeError(f"symmetric must be True or False, not {symmetric!r}")
    if scale is None and zero_point is not None:
        raise ValueError("zero_point needs a scale to go with it; pass both, or neither to have them chosen")
    values, shape = check_finite("x", given), () if axis is None else (given.shape[axis],)
    with np.errstate(over="ignore", under="ignore"):
        if scale is None:
            scales, zero_points = _choose(values, codes, axis, symmetric)
        else:
            scales = _fit("scale", check_finite("scale", scale), shape)
            if (scales <= 0).any():
                raise ValueError(f"scale must be above 0 as float32, but has {scales.min()}")
            checked = check_integers("zero_point", 0 if zero_point is None else zero_point, limits(codes))
            zero_points = _fit("zero_point", checked.values, shape).astype(codes)
        values /= _along(scales, axis, values.ndim)
    np.rint(values, out=values)
    values += _along(zero_points, axis, values.ndim)
    return Quantized(np.clip(values, *limits(codes), out=values).astype(codes), scales[()], zero_points[()], axis)
