"""Elementwise operators on two tensors, and conversions."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from lowp._graph import build, functions
from lowp._graph.primitives import BOOL, FLOAT32, INT8, INT16, INT32, INT64, NUMBERS, UINT8
from lowp._graph.sizes import count
from lowp._graph.tensor import Tensor, apply, clip, constant, fma, maximum, minimum, select
from lowp._spec.checks import check_dtype, limits
from lowp.tflite._fixed_point import Multiplier, reciprocal, rescale, round_floats, shift_far_right, shift_right, times
from lowp.tflite._node import (
    CODES,
    RANGES,
    TfliteNode,
    Translator,
    Unsupported,
    centred,
    coding_of,
    fused_activation,
    scale_of,
)
from lowp.tflite._planes import fit_plane

_LEAST_VALUES_TO_FIT = 1024  # a guess: fewer would never repay the search
_PLAIN = (INT32, INT64, FLOAT32)


def _operands(node: TfliteNode, dtypes: tuple[np.dtype, ...] = NUMBERS) -> tuple[Tensor, Tensor]:
    a, b = node.input(0, dtypes), node.input(1, dtypes)
    check_dtype("its second input", b.dtype, [a.dtype])
    return a, b


def _activate(y: Tensor, activation: str) -> Tensor:
    """Without an activation, LiteRT still clamps floats to the finite ones."""
    least, most = (np.finfo(FLOAT32).min, np.finfo(FLOAT32).max) if y.dtype == FLOAT32 else limits(y.dtype)
    low, high = RANGES[activation]
    return clip(y, max(low, least), min(high, most))


def _on_one_scale(a: Tensor, b: Tensor, headroom: int) -> tuple[Tensor, Tensor, float]:
    """Both as int32 steps of one size, and that size."""
    common = 2 * float(max(coding_of(a).scale, coding_of(b).scale))
    a, b = (rescale(centred(x), Multiplier.of(scale_of(x) / common), headroom) for x in (a, b))
    return a, b, common / 2**headroom


def _shifts_to_output(node: TfliteNode, a: Tensor, b: Tensor) -> list[int] | None:
    """The right shifts that give `a` and `b` the output's scale, if all three scales are powers of two."""
    logs = [math.log2(coding.scale) for coding in (coding_of(a), coding_of(b), node.coding)]
    if any(abs(log - round(log)) >= 1e-3 for log in logs):
        return None
    shifts = [round(logs[2]) - round(log) for log in logs[:2]]
    return shifts if min(shifts) == 0 and max(shifts) < 32 else None


def _add_or_subtract(primitive: str, options_name: str, node: TfliteNode) -> Tensor:
    a, b = _operands(node)
    options = node.options(options_name)
    activation = fused_activation(options)
    if a.dtype in _PLAIN:
        return _activate(apply(primitive, a, b), activation)
    may_shift = a.dtype == INT16 and node.operator.has_options and options.PotScaleInt16()
    if may_shift and (shifts := _shifts_to_output(node, a, b)):
        a, b = shift_right(centred(a), shifts[0]), shift_right(centred(b), shifts[1])
        return node.to_codes(apply(primitive, a, b), activation)
    if a.dtype != INT16 and max(count(a.shape), count(b.shape)) >= _LEAST_VALUES_TO_FIT:
        fitted = _fitted_sum(primitive, node, a, b, activation)
        if fitted is not None:
            return fitted
    return _rescaled_sum(primitive, node, a, b, activation)


def _rescaled_sum(primitive: str, node: TfliteNode, a: Tensor, b: Tensor, activation: str) -> Tensor:
    """LiteRT's own arithmetic."""
    a, b, step = _on_one_scale(a, b, 15 if a.dtype == INT16 else 20)
    return node.to_codes(rescale(apply(primitive, a, b), Multiplier.of(step / node.scale)), activation)


def _fitted_sum(primitive: str, node: TfliteNode, a: Tensor, b: Tensor, activation: str) -> Tensor | None:
    """The codes of `_rescaled_sum` in fewer instructions, if a plane gives them all."""
    lowest, highest = limits(a.dtype)
    codes = np.arange(lowest, highest + 1)
    every_a = constant(codes[:, None], a.dtype, a.coding)
    every_b = constant(codes, b.dtype, b.coding)
    table = _rescaled_sum(primitive, node, every_a, every_b, activation).value
    assert table is not None
    a_zero, b_zero, y_zero = (coding.zero_point for coding in (coding_of(a), coding_of(b), node.coding))
    slopes = scale_of(a) / node.scale, scale_of(b) / node.scale * (-1 if primitive == "subtract" else 1)
    low, high = node.code_range(activation)
    y, bounds = table.astype(np.int64) - y_zero, (low - y_zero, high - y_zero)
    plane = fit_plane(codes - a_zero, codes - b_zero, slopes, y, bounds)
    if plane is None:
        return None
    offset = np.int64(plane.c - plane.p * a_zero - plane.q * b_zero).astype(INT32)  # may wrap, like the sum
    steps = (a.cast(INT32) * plane.p + b.cast(INT32) * plane.q + offset) >> plane.shift
    return node.to_codes(steps, activation)


def _multiply(node: TfliteNode) -> Tensor:
    a, b = _operands(node)
    activation = fused_activation(node.options("MulOptions"))
    if a.dtype in _PLAIN:
        return _activate(a * b, activation)
    multiplier = Multiplier.of(scale_of(a) * scale_of(b) / node.scale)
    return node.to_codes(rescale(centred(a) * centred(b), multiplier), activation)


def _divide(node: TfliteNode) -> Tensor:
    a, b = _operands(node, (*CODES, INT32, FLOAT32))
    activation = fused_activation(node.options("DivOptions"))
    if a.dtype in _PLAIN:
        return _activate(a / b, activation)
    multiplier = Multiplier.of(scale_of(a) / (scale_of(b) * node.scale))
    top, bottom = centred(a), centred(b)
    top, bottom = select(bottom < 0, -top, top), maximum(abs(bottom), 1)
    inverse, halvings = reciprocal(bottom)
    headroom = apply("leading_zeros", select(top < 0, -top - 1, top)) - 1
    scaled = times(times(top << headroom, inverse), multiplier.fraction)
    return node.to_codes(shift_far_right(scaled, maximum(halvings + headroom - multiplier.exponent, 0)), activation)


def _floor_quotient(a: Tensor, b: Tensor) -> Tensor:
    """A quotient of integers is truncated, and one of floats may be rounded up to a whole number."""
    quotient = apply("floor", a / b) if a.dtype == FLOAT32 else a / b
    rest = _remainder(a, b, quotient)
    return quotient - (((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))).cast(a.dtype)


def _remainder(a: Tensor, b: Tensor, quotient: Tensor) -> Tensor:
    return fma(-quotient, b, a) if a.dtype == FLOAT32 else a - quotient * b


def _floor_remainder(node: TfliteNode) -> Tensor:
    a, b = _operands(node)
    return _remainder(a, b, _floor_quotient(a, b))


def _add_all(node: TfliteNode) -> Tensor:
    return sum(node.all_inputs()[1:], node.input(0, _PLAIN))


def _select(node: TfliteNode) -> Tensor:
    """In the first version, a vector of conditions chooses whole rows."""
    condition, if_true = node.input(0), node.input(1)
    if node.kind == "SELECT" and condition.ndim == 1 < if_true.ndim:
        condition = build.reshape(condition, (-1, *[1] * (if_true.ndim - 1)))
    return select(condition, if_true, node.input(2))


def _squared_difference(node: TfliteNode) -> Tensor:
    a, b = _operands(node, (INT8, INT32, FLOAT32))
    if a.dtype in _PLAIN:
        difference = a - b
        return difference * difference
    a, b, step = _on_one_scale(a, b, 7)
    difference = a - b
    return node.to_codes(rescale(difference * difference, Multiplier.of(step * step / node.scale)))


def _compare(primitive: str, node: TfliteNode, *, swap: bool = False) -> Tensor:
    a, b = _operands(node, (BOOL, INT8, UINT8, *_PLAIN))
    if a.dtype in CODES:
        a, b = (rescale(centred(x), Multiplier.of(scale_of(x)), 8) for x in (a, b))
    return apply(primitive, b, a) if swap else apply(primitive, a, b)


def _quantize(node: TfliteNode) -> Tensor:
    x = node.input(0, (*CODES, INT32, FLOAT32))
    if node.dtype not in CODES and (x.dtype, node.dtype) != (INT16, INT32):
        raise Unsupported(f"to {node.dtype}")
    scale, zero_point, _ = node.coding
    if x.dtype != FLOAT32:
        return node.to_codes(rescale(centred(x), Multiplier.of(scale_of(x) / float(scale))))
    low, high = limits(node.dtype)
    return (round_floats(x / scale, low - zero_point, high - zero_point) + zero_point).cast(node.dtype)


def _dequantize(node: TfliteNode) -> Tensor:
    x = node.input(0, CODES)
    if x.coding is None or x.coding.axis is None:
        coding_of(x)  # refuses a missing or invalid one
    return functions.dequantize(x)


TRANSLATORS: dict[str, Translator] = {
    "ADD": partial(_add_or_subtract, "add", "AddOptions"),
    "SUB": partial(_add_or_subtract, "subtract", "SubOptions"),
    "MUL": _multiply,
    "DIV": _divide,
    "FLOOR_DIV": lambda node: _floor_quotient(*_operands(node)),
    "FLOOR_MOD": _floor_remainder,
    "ADD_N": _add_all,
    "SQUARED_DIFFERENCE": _squared_difference,
    "MAXIMUM": lambda node: maximum(*_operands(node)),
    "MINIMUM": lambda node: minimum(*_operands(node)),
    "NEG": lambda node: -node.input(0, _PLAIN),
    "EQUAL": partial(_compare, "equal"),
    "NOT_EQUAL": partial(_compare, "not_equal"),
    "LESS": partial(_compare, "less"),
    "LESS_EQUAL": partial(_compare, "less_equal"),
    "GREATER": partial(_compare, "less", swap=True),
    "GREATER_EQUAL": partial(_compare, "less_equal", swap=True),
    "LOGICAL_NOT": lambda node: ~node.input(0, [BOOL]),
    "LOGICAL_AND": lambda node: apply("and", *_operands(node, (BOOL,))),
    "LOGICAL_OR": lambda node: apply("or", *_operands(node, (BOOL,))),
    "SELECT": _select,
    "SELECT_V2": _select,
    "CAST": lambda node: node.input(0).cast(node.dtype),
    "QUANTIZE": _quantize,
    "DEQUANTIZE": _dequantize,
}
