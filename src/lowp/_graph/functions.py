"""Functions composed of the graph's operators, so that they give the same bits everywhere and fuse with all else.

The polynomials are minimax fits, listed from the constant term up. Stated errors include float32's rounding.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from lowp._graph import build
from lowp._graph.operators.count import consecutive
from lowp._graph.primitives import FLOAT32, INT32, UINT8
from lowp._graph.sizes import Size, Symbolic, count
from lowp._graph.tensor import Tensor, apply, as_tensor, clip, constant, fma, maximum, minimum, select
from lowp._spec.attention import EXP_TERMS, LEAST_EXPONENT, LN2_HIGH, LN2_LOW, ROUNDER
from lowp._spec.checks import limits
from lowp._spec.symbols import larger
from lowp._spec.window import check_window

_ROUNDER_BITS = int(np.float32(ROUNDER).view(np.int32))
_HEADROOM, _EXP_IS_ZERO = 32, -110.0  # there, n + _HEADROOM is -127
_LOG = (-0.4999999, 0.3333395, -0.25001752, 0.19962044, -0.16570601, 0.14918427, -0.1430693, 0.087325945)
_TURNS_HIGH = float(np.float32(1 / math.tau))  # in a radian
_TURNS_LOW = 1 / math.tau - _TURNS_HIGH
_SINE = (6.2831855, -41.34168, 81.60223, -76.57478, 39.709045)  # of up to a quarter turn, in odd powers
_ATAN = (1.0, -0.33333072, 0.1999262, -0.14203644, 0.10640933, -0.075042926, 0.042691495, -0.016068613, 0.002849885)


class _OddRational(NamedTuple):
    """`x * top(x**2) / bottom(x**2)`, for a function that is flat past `limit`."""

    top: tuple[float, ...]
    bottom: tuple[float, ...]
    limit: float

    def over_x(self, x: Tensor) -> Tensor:
        square = x * x
        return _polynomial(square, self.top) / _polynomial(square, self.bottom)

    def stretched(self, width: float, height: float) -> _OddRational:
        """`height * self(x / width)`."""
        top = tuple(height * term / width ** (2 * power + 1) for power, term in enumerate(self.top))
        bottom = tuple(term / width ** (2 * power) for power, term in enumerate(self.bottom))
        return _OddRational(top, bottom, self.limit * width)


_TANH = _OddRational(
    top=(1.0, 0.13381027, 0.0034955891, 2.0609097e-05, 1.3354679e-08),
    bottom=(1.0, 0.46714342, 0.025876986, 0.00032856365, 7.776566e-07),
    limit=9.0,
)
_ERF = _OddRational(
    top=(1.1283789, 0.3104526, 0.066926405, 0.008396935, 0.00030022822),
    bottom=(1.0, 0.6084566, 0.162172, 0.024382608, 0.002115665, 1.756611e-05),
    limit=3.9,
)
_NORMAL = _ERF.stretched(math.sqrt(2), 0.5)  # the normal distribution function, less a half


def _polynomial(x: Tensor, terms: Sequence[float]) -> Tensor:
    total = constant(terms[-1], FLOAT32)
    for term in reversed(terms[:-1]):
        total = fma(total, x, term)
    return total


def _exp_times_power_of_two(x: Tensor, power: Any) -> Tensor:
    """`exp(x) * 2**power`, by exp(x) = 2**n * exp(r). `n + power` must be from -127, which gives 0, to 128."""
    rounder = power + (ROUNDER + 127)  # with the exponent's bias
    biased = fma(x, 1 / math.log(2), rounder)
    n = biased - rounder
    r = fma(n, -LN2_LOW, fma(n, -LN2_HIGH, x))
    return _polynomial(r, EXP_TERMS) * (biased.bit_cast(INT32) << 23).bit_cast(FLOAT32)


def quick_exp(x: Tensor) -> Tensor:
    """For x up to 89. It is 0 below -87.7 and infinite above 88.4, a little before float32 runs out."""
    return _exp_times_power_of_two(maximum(LEAST_EXPONENT, x), 0)


def exp(x: Tensor) -> Tensor:
    """To a relative 2e-7, or to the last bit of a subnormal result."""
    # At both ends of the range 2**n is no normal float, so part of it is applied last.
    is_small = x < 0
    power = select(is_small, constant(_HEADROOM, FLOAT32), -_HEADROOM)
    rest = select(is_small, constant(2.0**-_HEADROOM, FLOAT32), 2.0**_HEADROOM)
    return _exp_times_power_of_two(maximum(_EXP_IS_ZERO, minimum(89.0, x)), power) * rest


def log(x: Tensor) -> Tensor:
    """To a relative 2e-7."""
    tiny = x < 2.0**-126
    bits = select(tiny, x * 2.0**23, x).bit_cast(INT32)
    power = (bits - np.float32(math.sqrt(0.5)).view(np.int32)) >> 23
    r = (bits - (power << 23)).bit_cast(FLOAT32) - 1
    n = select(tiny, power - 23, power).cast(FLOAT32)
    y = fma(n, math.log(2), fma(r * r, _polynomial(r, _LOG), r))
    special = select(apply("equal", x, 0), -np.inf, select(x > 0, x, np.nan))
    return select((x > 0) & (x < np.inf), y, special)


def softplus(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`, to a relative 5e-7."""
    small = exp(-abs(x))
    rounded = 1 + small
    return maximum(0, x) + (log(rounded) + (small - (rounded - 1)) / rounded)


def _wave(x: Tensor, is_cosine: bool) -> Tensor:
    """It counts turns in two floats, so that taking away the whole ones leaves a precise angle."""
    turns = x * _TURNS_HIGH
    low = fma(x, _TURNS_LOW, fma(x, _TURNS_HIGH, -turns))
    high = turns - apply("round", turns)
    roughly = high + low
    biased = fma(roughly + 0.25 if is_cosine else roughly, 2, ROUNDER)
    half_turns = biased - ROUNDER
    angle = fma(half_turns - 0.5 if is_cosine else half_turns, -0.5, high) + low
    sine = angle * _polynomial(angle * angle, _SINE)
    return clip((sine.bit_cast(INT32) ^ (biased.bit_cast(INT32) << 31)).bit_cast(FLOAT32), -1, 1)


def sin(x: Tensor) -> Tensor:
    """To 3e-7 for x up to 1e7. The error then grows in step with x."""
    return _wave(x, is_cosine=False)


def cos(x: Tensor) -> Tensor:
    """To the same error as `sin`."""
    return _wave(x, is_cosine=True)


def atan(x: Tensor) -> Tensor:
    """To a relative 3e-7."""
    is_steep = abs(x) > 1
    slope = select(is_steep, -1 / x, x)
    angle = slope * _polynomial(slope * slope, _ATAN)
    return select(is_steep, select(x < 0, angle - math.pi / 2, angle + math.pi / 2), angle)


def _saturating(function: _OddRational, x: Tensor) -> Tensor:
    x = clip(x, -function.limit, function.limit)
    return clip(x * function.over_x(x), -1, 1)


def tanh(x: Tensor) -> Tensor:
    """To a relative 5e-7."""
    return _saturating(_TANH, x)


def erf(x: Tensor) -> Tensor:
    """To a relative 7e-7."""
    return _saturating(_ERF, x)


def sigmoid(x: Tensor) -> Tensor:
    """To a relative 3e-7, or to the last bit of a subnormal result."""
    one = 2.0**_HEADROOM
    small = _exp_times_power_of_two(maximum(_EXP_IS_ZERO, -abs(x)), _HEADROOM)
    return select(x < 0, small, one) / (small + one)


def gelu(x: Tensor) -> Tensor:
    """`x * (1 + erf(x / sqrt(2))) / 2`, to 4e-7 times the larger of 1 and `abs(x)`."""
    x = maximum(-_NORMAL.limit, x)
    inner = minimum(_NORMAL.limit, x)
    return x * fma(inner, _NORMAL.over_x(inner), 0.5)


def gelu_tanh(x: Tensor) -> Tensor:
    """GELU's tanh approximation, to the same error."""
    slope = -2 * math.sqrt(2 / math.pi)
    return x / (1 + quick_exp(minimum(89.0, x * fma(x * x, 0.044715 * slope, slope))))


def size_as_tensor(size: Size, dtype: Any) -> Tensor:
    """A 0-D tensor that holds `size`, without pinning it."""
    if not isinstance(size, Symbolic):
        return constant(size, dtype)
    return build.reshape(consecutive(size, 1), ()).cast(dtype)


def arange(size: Size, dtype: Any) -> Tensor:
    """0 to `size - 1`."""
    return consecutive(0, size).cast(dtype)


def without_axes(x: Tensor, axes: Collection[int]) -> Tensor:
    """Drops these axes. Each must have size 1, and be counted from the start."""
    return build.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def tile(x: Tensor, repeats: Sequence[Size]) -> Tensor:
    pairs = list(zip(repeats, x.shape, strict=True))
    spaced = build.reshape(x, [size for length in x.shape for size in (1, length)])
    spread = build.broadcast(spaced, itertools.chain(*pairs))
    return build.reshape(spread, [times * length for times, length in pairs])


def mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The axes stay, with size 1."""
    total = build.reduce("sum", x, axes)
    return total / size_as_tensor(count(x.shape[axis] for axis in {axis % x.ndim for axis in axes}), x.dtype)


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """A share under 1e-38 may be 0, since subnormal ones would slow the product that reads them."""
    weights = quick_exp(x - build.reduce("max", x, [axis]))
    return weights * (1 / build.reduce("sum", weights, [axis]))


def layer_norm(x: Tensor, scale: Any, bias: Any, epsilon: float, axes: Sequence[int] = (-1,)) -> Tensor:
    """`scale` and `bias` may each be None."""
    centred = x - mean(x, axes)
    normal = centred * (1 / apply("sqrt", mean(centred * centred, axes) + epsilon))
    if scale is None:
        return normal if bias is None else normal + bias
    return normal * scale if bias is None else fma(normal, scale, bias)


def round_to_codes(steps: Tensor, zero_point: Any, dtype: Any, clamp: tuple[int, int] | None = None) -> Tensor:
    """`rint(steps) + zero_point`, saturated to `clamp` or to a dtype of up to 16 bits. NaN gives the lowest code."""
    offset = as_tensor(zero_point, INT32).cast(INT32)
    low, high = clamp or limits(np.dtype(dtype))
    bounded = maximum(steps, (low - offset).cast(FLOAT32))
    if high < limits(np.dtype(dtype))[1]:
        bounded = minimum(bounded, (high - offset).cast(FLOAT32))
    # A positive float's bits grow with it, so one that is too large to be rounded still saturates.
    return ((bounded + ROUNDER).bit_cast(INT32) + (offset - _ROUNDER_BITS)).saturate(dtype)


def real_values(codes: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """`(codes - zero_point) * scale`, as ONNX DequantizeLinear."""
    is_centred = zero_point.value is not None and not zero_point.value.any()
    steps = codes if is_centred else codes.cast(INT32) - zero_point.cast(INT32)
    return steps.cast(FLOAT32) * scale


def dequantize(x: Tensor) -> Tensor:
    """The real values of `x`, by its coding."""
    if x.coding is None:
        raise ValueError(f"{x} has no scale, so it cannot be dequantized")
    axis = x.coding.axis
    shape = () if axis is None else (-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    scale = np.asarray(x.coding.scale, FLOAT32).reshape(shape)
    zero_point = np.asarray(x.coding.zero_point, INT32).reshape(shape)
    return real_values(x, constant(scale), constant(zero_point))


def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As ONNX DynamicQuantizeLinear: uint8 codes, and their 0-D scale and zero point."""
    low = minimum(build.reshape(build.reduce("min", x, range(x.ndim)), ()), 0)
    high = maximum(build.reshape(build.reduce("max", x, range(x.ndim)), ()), 0)
    scale = select(low < high, (high - low) / 255, 1)
    zero_point = round_to_codes(-low / scale, 0, UINT8)
    return round_to_codes(x / scale, zero_point, UINT8), scale, zero_point


def take(x: Tensor, indices: Any, axis: int) -> Tensor:
    """A gather by constant indices, which is also a nearest-neighbour resize of one axis."""
    return build.gather(x, constant(indices, INT32), axis)


def resize_linear(x: Tensor, positions: Any, axis: int) -> Tensor:
    """Floats interpolated along `axis` at real `positions`, which are first clipped to it."""
    axis = build.check_axis(axis, x.ndim)
    last = size_as_tensor(x.shape[axis] - 1, INT32)
    clipped = clip(as_tensor(positions, FLOAT32), 0, last.cast(FLOAT32))
    below = clipped.cast(INT32)
    low, high = build.gather(x, below, axis), build.gather(x, minimum(below + 1, last), axis)
    return fma(high - low, build.reshape(clipped - below.cast(FLOAT32), (-1, *[1] * (x.ndim - 1 - axis))), low)


def resize_cubic(x: Tensor, positions: Tensor, axis: int, slope: float, excludes_outside: bool) -> Tensor:
    """Floats interpolated along `axis` by Keys' kernel, whose slope one element from its centre is `slope`.

    A tap outside the axis reads its end, unless `excludes_outside` gives that tap's weight to the others.
    """
    last = size_as_tensor(x.shape[axis] - 1, FLOAT32)
    below = apply("floor", positions)
    weights, values = [], []
    for step in (-1, 0, 1, 2):
        place = below + step
        distance = abs(place - positions)
        if step in (0, 1):
            weight = (distance * (slope + 2) - (slope + 3)) * distance * distance + 1
        else:
            weight = (((distance - 5) * distance + 8) * distance - 4) * slope
        if excludes_outside:
            weight = select(place < 0, 0, select(place > last, 0, weight))
        weights.append(build.reshape(weight, (-1, *[1] * (x.ndim - 1 - axis))))
        values.append(build.gather(x, clip(place, 0, last).cast(INT32), axis))
    total = weights[0] * values[0]
    for weight, value in zip(weights[1:], values[1:], strict=True):
        total = fma(weight, value, total)
    return total / sum(weights[1:], weights[0]) if excludes_outside else total


class _Phase(NamedTuple):
    """Along one axis, the plain convolution that gives every `stride`-th result of a transposed one."""

    taps: list[int]  # of the filter; none where these results hold only the bias
    dilation: int
    padding: tuple[int, int]
    skipped: int  # results at its start that are not wanted


def _phases(taps: int, stride: int, dilation: int, before: int, length: int, outputs: int) -> list[_Phase]:
    phases = []
    for phase in range(stride if outputs >= stride else outputs):
        chosen = [tap for tap in reversed(range(taps)) if (phase + before - tap * dilation) % stride == 0]
        offsets = [(phase + before - tap * dilation) // stride for tap in chosen] or [0]
        padding = max(-offsets[0], 0), larger(-(-outputs // stride) + offsets[-1] - length, 0)
        phases.append(_Phase(chosen, dilation // math.gcd(stride, dilation), padding, max(offsets[0], 0)))
    return phases


def transposed_convolution(
    x: Tensor,
    w: Tensor,
    size: Sequence[int],
    *,
    stride: Any = 1,
    dilation: Any = 1,
    before: Sequence[int] = (0, 0),
    w_zero_point: Any = 0,
    **terms: Any,
) -> Tensor:
    """Input pixel `i` and tap `k` add to result pixel `i * stride + k * dilation - before`, of `size` (height, width).

    `w` and `terms` are as `build.convolution`'s. Each phase of the stride is a convolution by just its own taps.
    """
    if w.value is None or x.ndim != 4 or any(length < 1 for length in size):
        raise ValueError(f"a transposed convolution needs constant weights, NHWC images and a size over 0, not {size}")
    window = check_window(w.value.shape, stride, 0, dilation)
    rows, columns = (
        _phases(window.size[i], window.stride[i], window.dilation[i], before[i], x.shape[1 + i], size[i])
        for i in (0, 1)
    )
    height, width = (-(-size[i] // window.stride[i]) for i in (0, 1))
    parts = []
    for row, column in itertools.product(rows, columns):
        filters, zero_point = w.value[:, row.taps][:, :, column.taps], w_zero_point
        padding = row.padding, column.padding
        if not filters.size:
            shape = len(filters), max(len(row.taps), 1), max(len(column.taps), 1), filters.shape[3]
            filters, zero_point = np.zeros(shape, w.dtype), 0
        spacing = row.dilation, column.dilation
        y = build.convolution(x, constant(filters), padding=padding, dilation=spacing, w_zero_point=zero_point, **terms)
        y = build.slice_axis(y, 1, row.skipped, row.skipped + height)
        parts.append(build.slice_axis(y, 2, column.skipped, column.skipped + width))
    batch, channels = x.shape[0], w.shape[0]
    y = build.reshape(build.concatenate(parts, 3), (batch, height, width, len(rows), len(columns), channels))
    interleaved = build.transpose(y, (0, 1, 3, 2, 4, 5))
    y = build.reshape(interleaved, (batch, height * len(rows), width * len(columns), channels))
    return build.slice_axis(build.slice_axis(y, 1, 0, size[0]), 2, 0, size[1])
