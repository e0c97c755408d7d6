"""What lowp must return, from the documented formulas in int64 NumPy. It shares no arithmetic with the library."""

import numpy as np

import lowp

F32 = np.float32


def by_row(values, dtype=np.int64):
    """A scalar, (M,) or (..., M, 1), shaped to broadcast along rows."""
    values = np.asarray(values, dtype)
    return values.reshape(()) if values.size == 1 else values[:, None] if values.ndim == 1 else values


def sums(a, b, a_zero_point=0, b_zero_point=0, bias=None):
    """The exact sums of operands that have at least two axes."""
    products = (a.astype(np.int64) - by_row(a_zero_point)) @ (b.astype(np.int64) - np.asarray(b_zero_point, np.int64))
    return products if bias is None else products + np.asarray(bias, np.int64)


def _require_fit(acc, dtype):
    if (acc.astype(dtype) != acc).any():
        raise OverflowError


def _divide(x, exponent, rounding):
    """x / 2**exponent, by the remainder rather than by adding a half."""
    divisor = 2 ** np.asarray(exponent, np.int64)
    quotient, remainder = np.divmod(x, divisor)
    if rounding == "floor":
        return quotient
    tie_goes_up = True if rounding == "up" else x > 0
    return quotient + ((2 * remainder > divisor) | ((2 * remainder == divisor) & tie_goes_up))


def _fixed_point(acc, stage):
    shift = np.asarray(stage.right_shift, np.int64)
    if stage.rounding == "q15":
        if ((acc < -(2**47)) | (acc >= 2**47)).any():
            raise OverflowError
        multiplier = np.minimum(_divide(np.asarray(stage.multiplier, np.int64), 16, "up"), 32767)
        return _divide(acc * multiplier, 15 + shift, "up") + stage.zero_point
    _require_fit(acc, np.int32)
    if stage.rounding == "single":
        return (acc * stage.multiplier + 2 ** (30 + shift)) // 2 ** (31 + shift) + stage.zero_point
    x = np.minimum(np.maximum(acc * 2 ** np.maximum(-shift, 0), -(2**31)), 2**31 - 1)
    high = (x * stage.multiplier + 2**30) // 2**31
    return _divide(high, np.maximum(shift, 0), "away" if stage.rounding == "double" else "up") + stage.zero_point


def _integer_scale(acc, stage):
    _require_fit(acc, np.int32)
    product = (acc + stage.offset) * stage.multiplier
    return _divide(product, stage.right_shift, "floor" if stage.rounding == "floor" else "away")


def _float_scale(acc, stage):
    if stage.rounding == "even":
        return np.rint(acc.astype(F32) * F32(stage.scale)).astype(np.float64) + stage.zero_point
    scaled = acc.astype(np.float64) * stage.scale
    whole = np.floor(abs(scaled))
    return np.copysign(whole + (abs(scaled) - whole >= 0.5), scaled) + stage.zero_point


def _dequantize(acc, stage):
    row_scale = by_row(1 if stage.row_scale is None else stage.row_scale, F32)
    y = acc.astype(F32) * (row_scale * F32(stage.scale))
    return y if stage.float_bias is None else y + F32(stage.float_bias)


_FORMULAS = {
    lowp.FixedPoint: _fixed_point,
    lowp.IntegerScale: _integer_scale,
    lowp.FloatScale: _float_scale,
    lowp.Dequantize: _dequantize,
}


def staged(acc, stage):
    """`stage` applied to int64 sums, or OverflowError."""
    if isinstance(stage, lowp.Accumulator):
        _require_fit(acc, stage.dtype)
        return acc.astype(stage.dtype)
    with np.errstate(all="ignore"):
        y = _FORMULAS[type(stage)](acc, stage)
    low, high = stage.clamp or (None, None)
    if low is not None:
        y = np.where(y < low, low, y)
    if high is not None:
        y = np.where(y > high, high, y)
    if stage.dtype.kind != "f":
        codes = np.iinfo(stage.dtype)
        y = np.minimum(np.maximum(y, codes.min), codes.max)
    return y.astype(stage.dtype)


def matmul(a, b, *, output=None, **terms):
    a, b = np.asarray(a), np.asarray(b)
    acc = sums(a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b, **terms)
    imagined = [axis for axis, operand in ((-2, a), (-1, b)) if operand.ndim == 1]
    return staged(acc, output or lowp.Accumulator()).squeeze(tuple(imagined))


def _padding(padding, lengths, spans, strides):
    if padding == "same":
        totals = [max((-(-n // s) - 1) * s + span - n, 0) for n, span, s in zip(lengths, spans, strides, strict=True)]
        return [(total // 2, (total + 1) // 2) for total in totals]
    sides = (0, 0) if padding == "valid" else padding if isinstance(padding, tuple) else (padding, padding)
    return [side if isinstance(side, tuple) else (side, side) for side in sides]


def conv2d(x, w, *, stride=1, padding=0, dilation=1, groups=1, x_zero_point=0, w_zero_point=0, bias=None, output=None):
    (n, height, width, channels), strides, dilations = w.shape, np.resize(stride, 2), np.resize(dilation, 2)
    spans = (np.array([height, width]) - 1) * dilations + 1
    image = np.pad(
        x.astype(np.int64) - x_zero_point, [(0, 0), *_padding(padding, x.shape[1:3], spans, strides), (0, 0)]
    )
    filters = w.astype(np.int64) - np.asarray(w_zero_point, np.int64).reshape(-1, 1, 1, 1)
    filters = filters.reshape(groups, n // groups, height, width, channels)
    lines, pixels = (np.arange(0, image.shape[1 + axis] - spans[axis] + 1, strides[axis]) for axis in (0, 1))
    shape = len(x), len(lines), len(pixels)
    acc = np.zeros((*shape, n), np.int64) + (0 if bias is None else bias)
    for i, j in np.ndindex(height, width):
        seen = image[:, lines[:, None] + i * dilations[0], pixels + j * dilations[1]].reshape(*shape, groups, channels)
        acc += np.einsum("byxgc,goc->byxgo", seen, filters[:, :, i, j]).reshape(acc.shape)
    return staged(acc, output or lowp.Accumulator())


def dense(x, w, bias=None):
    """Symmetric codes for each column of `w`, and asymmetric ones for each row of `x`."""
    with np.errstate(all="ignore"):
        x, w = x.astype(F32), w.astype(F32)
        w_scale = abs(w).max(0, initial=0) / F32(127)
        w_scale[w_scale == 0] = 1
        w_codes = np.clip(np.rint(w / w_scale), -128, 127).astype(np.int64)

        finite = np.isfinite(x).all(-1, keepdims=True)
        x = np.where(finite, x, F32(0))
        low, high = x.min(-1, keepdims=True, initial=0), x.max(-1, keepdims=True, initial=0)
        scale = (high - low) / F32(255)
        scale = np.where(np.isinf(scale), ((high.astype(np.float64) - low) / 255).astype(F32), scale)
        scale[scale == 0] = 1
        zero_point = np.clip(np.rint(-low / scale), 0, 255)
        centred = (np.clip(np.rint(x / scale) + zero_point, 0, 255) - zero_point).astype(np.int64)
        y = np.asarray(centred @ w_codes).astype(F32) * (scale * w_scale)
        return np.where(finite, y if bias is None else y + F32(bias), F32("nan"))


def assert_same(found, expected):
    """The same shape, dtype and values, with no broadcasting. NaN equals NaN."""
    assert (found.shape, found.dtype.newbyteorder("=")) == (expected.shape, expected.dtype)
    if not (found == expected).all():
        np.testing.assert_array_equal(found, expected)
