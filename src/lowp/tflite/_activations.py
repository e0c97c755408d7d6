"""Functions of one quantized tensor."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from lowp._graph import build
from lowp._graph.primitives import FLOAT32, INT8, INT16, INT32, UINT8
from lowp._graph.tensor import Tensor, apply, clip, constant, minimum, select
from lowp._spec.checks import limits
from lowp.tflite._fixed_point import Multiplier, inverse_sqrt, rescale, round_away, shift_right, times
from lowp.tflite._node import CODES, RANGES, TfliteNode, Translator, centred, coding_of, scale_of
from lowp.tflite._tables import RealFunction, look_up, tabulated


def _in_float32(function: Callable[[float], float]) -> RealFunction:
    """Rounded from float64, so that no table depends on the CPU's float32 library."""
    return lambda x: np.array([function(value) for value in x.tolist()]).astype(np.float32)


_exp = _in_float32(lambda x: math.exp(min(x, 100)))
_tanh, _erfc = _in_float32(math.tanh), _in_float32(math.erfc)
_log = _in_float32(lambda x: math.log(x) if x > 0 else -math.inf)
_expm1 = _in_float32(lambda x: math.expm1(min(x, 100)))


def _by_table(function: RealFunction, node: TfliteNode) -> Tensor:
    x = node.input(0, CODES)
    return look_up(function, x, coding_of(x), node.coding)


def _relu(node: TfliteNode) -> Tensor:
    x = node.input(0, (*CODES, FLOAT32))
    if x.dtype == FLOAT32:
        return clip(x, *RANGES[node.kind])
    if coding_of(x) == node.coding:
        return clip(x, *node.code_range(node.kind))
    multiplier = Multiplier.of(scale_of(x) / node.scale)
    return node.to_codes(rescale(centred(x), multiplier), node.kind)


def _leaky_relu(node: TfliteNode) -> Tensor:
    x = node.input(0, CODES)
    alpha = node.options("LeakyReluOptions").Alpha()
    above = Multiplier.of(scale_of(x) / node.scale)
    below = Multiplier.of(scale_of(x) * alpha / node.scale)

    def function(codes: Tensor) -> Tensor:
        steps = centred(codes)
        return node.to_codes(select(steps < 0, rescale(steps, below), rescale(steps, above)))

    return tabulated(function, x)


def _prelu(node: TfliteNode) -> Tensor:
    x, alpha = node.input(0, CODES), node.input(1, (INT8, UINT8))
    above = Multiplier.of(scale_of(x) / node.scale)
    below = Multiplier.of(scale_of(x) * scale_of(alpha) / node.scale)
    steps = centred(x)
    return node.to_codes(select(steps < 0, rescale(steps * centred(alpha), below), rescale(steps, above)))


def _hard_swish(node: TfliteNode) -> Tensor:
    """`x` times a gate, both in 16-bit fixed point."""
    x = node.input(0, (INT8, UINT8))
    fine_scale = coding_of(x).scale / np.float32(128)
    to_output = Multiplier.of(fine_scale / node.coding.scale)
    to_gate = Multiplier.of(fine_scale / np.float32(3 / 32768))
    if to_output.exponent > 0:
        raise ValueError(f"its output's scale, {node.coding.scale}, must be over {fine_scale}")

    def function(codes: Tensor) -> Tensor:
        fine = centred(codes) << 7
        value = times(fine, to_output.short_fraction << 16)
        if to_gate.exponent > 0:
            widened = clip(fine << min(to_gate.exponent - 1, 15), *limits(INT16))
            gate = clip(times(widened, to_gate.short_fraction << 16) << 1, *limits(INT16))
        else:
            gate = shift_right(times(fine, to_gate.short_fraction << 16), -to_gate.exponent)
        gated = ((gate + 2**15) >> 1) * value / 2**15
        return node.to_codes(shift_right(gated, -to_output.exponent))

    return tabulated(function, x)


def _gelu(node: TfliteNode) -> Tensor:
    half = np.float32(0.5)

    def exact(x: np.ndarray) -> np.ndarray:
        return half * x * _erfc(x * np.float32(-math.sqrt(0.5)))

    def approximate(x: np.ndarray) -> np.ndarray:
        return half * x * (1 + _tanh(np.float32(math.sqrt(2 / math.pi)) * (x + np.float32(0.044715) * x * x * x)))

    return _by_table(approximate if node.options("GeluOptions").Approximate() else exact, node)


def _rsqrt(node: TfliteNode) -> Tensor:
    x = node.input(0, (INT8, INT16))
    if x.dtype == INT16:
        largest = np.float32(limits(INT16)[1]) * node.coding.scale
        return _by_table(lambda real: np.where(real > 0, 1 / np.sqrt(real), largest), node)
    fraction, exponent = Multiplier.of(1 / (math.sqrt(scale_of(x)) * node.scale))

    def function(codes: Tensor) -> Tensor:
        steps = centred(codes)
        root, shift = inverse_sqrt(steps)
        y = rescale(times(1 << 20 - shift, root), Multiplier(fraction, max(exponent - 20, -31)))
        return select(steps > 0, node.to_codes(y), limits(INT8)[1])

    return tabulated(function, x)


def _sqrt(node: TfliteNode) -> Tensor:
    x = node.input(0, (INT8, INT16, FLOAT32))
    if x.dtype == FLOAT32:
        return apply("sqrt", x)

    def function(codes: Tensor) -> Tensor:
        root = apply("sqrt", centred(codes).cast(FLOAT32) * coding_of(x).scale)
        return node.to_codes(minimum(root / node.coding.scale, 2**16).cast(INT32))  # LiteRT truncates here

    return tabulated(function, x)


def _logarithm(node: TfliteNode) -> Tensor:
    lowest = np.float32(limits(node.input(0, (INT8, INT16)).dtype)[0] - node.coding.zero_point) * node.coding.scale
    return _by_table(lambda x: np.where(x > 0, _log(x), lowest), node)


def _absolute(node: TfliteNode) -> Tensor:
    x = node.input(0, (INT8, INT16, INT32, FLOAT32))
    if x.dtype not in CODES:
        return abs(x)
    return node.to_codes(rescale(abs(centred(x)), Multiplier.of(scale_of(x) / node.scale)))


@cache
def _sigmoid_samples() -> np.ndarray:
    """2**16 times the sigmoid in steps of 1/24, each raised by half the sag of the next segment, then the ceiling."""
    exact = 2**16 / (1 + np.exp(-np.arange(511) / 48))
    sag = exact[1::2] - (exact[:-1:2] + exact[2::2]) / 2
    return np.append(round_away(exact[:-1:2] + sag / 2), 2**16 - 1).astype(np.int32)


def _sigmoid_argument(x: Tensor, exact_scales: tuple[float, ...]) -> Tensor:
    """int16 codes, brought to the scale 2**-12 / 3."""
    scale = scale_of(x)
    for exact in exact_scales:
        if abs(math.log2(scale / exact)) < 1e-3:
            return x.cast(INT32) * round(exact * 3 * 2**12)
    multiplier = scale * 3 * 2**12
    if multiplier >= 2**15:
        raise ValueError(f"its input's scale, {scale}, must be under 8 / 3")
    shift = 0
    while multiplier <= (2**15 - 1) / 2 and shift <= 30:
        multiplier, shift = 2 * multiplier, shift + 1
    return (x.cast(INT32) * int(multiplier) + (1 << shift >> 1)) >> shift


def _sigmoid_of_magnitude(x: Tensor, bits: int, ceiling: int) -> Tensor:
    """With `bits` of `x` between samples, and as many more in the result. It is `ceiling` past the last sample."""
    samples, magnitude = _sigmoid_samples(), abs(x)
    segment = minimum(magnitude >> bits, 255)
    bases, slopes = np.append(samples[:-1] << bits, ceiling), np.append(np.diff(samples), 0)
    rise = build.gather(constant(slopes, INT32), segment) * (magnitude & (1 << bits) - 1)
    return build.gather(constant(bases, INT32), segment) + rise


def _logistic(node: TfliteNode) -> Tensor:
    if node.input(0).dtype != INT16:
        return _by_table(lambda x: 1 / (1 + _exp(-x)), node)
    x = _sigmoid_argument(node.input(0), (2**-12,))
    y = _sigmoid_of_magnitude(x, 9, 0x7FFF << 10)
    return (select(x < 0, (2**25 + 2**9 - 1) - y, y + 2**9) >> 10).cast(INT16)


def _hyperbolic_tangent(node: TfliteNode) -> Tensor:
    if node.input(0).dtype != INT16:
        return _by_table(_tanh, node)
    x = _sigmoid_argument(node.input(0), (2**-12, 2**-11))
    y = _sigmoid_of_magnitude(x, 8, 0xFFFF << 8)
    return (select(x < 0, (2**23 + 2**7 - 1) - y, y - (2**23 - 2**7)) >> 8).cast(INT16)


TRANSLATORS: dict[str, Translator] = {
    **dict.fromkeys(("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1"), _relu),
    "ABS": _absolute,
    "ELU": partial(_by_table, lambda x: np.where(x < 0, _expm1(x), x)),
    "EXP": partial(_by_table, _exp),
    "GELU": _gelu,
    "HARD_SWISH": _hard_swish,
    "LEAKY_RELU": _leaky_relu,
    "LOG": _logarithm,
    "LOGISTIC": _logistic,
    "PRELU": _prelu,
    "RSQRT": _rsqrt,
    "SQRT": _sqrt,
    "TANH": _hyperbolic_tangent,
}
