"""Turns one query's products into weights, in place, on vectors of 16 lanes whatever the CPU's width."""

from __future__ import annotations

import math
from collections.abc import Callable

from lowp._cpu.isa.base import Isa
from lowp._cpu.llvm.ir import F32, I32, Value
from lowp._spec.attention import EXP_TERMS, LEAST_EXPONENT, LN2_HIGH, LN2_LOW, ROUNDER

LANES = 16
_VECTOR = F32 * LANES
_EXPONENT_BIAS, _FRACTION_BITS = 127, 23  # of float32
_AT_ONCE = 4  # vectors, so that the running maximum does not wait for itself


def _larger(x: Value, y: Value) -> Value:
    """`y` if either is NaN."""
    return (x > y).select(x, y)


def _across_lanes(combine: Callable[[Value, Value], Value], lanes: Value) -> Value:
    while half := lanes.type.lanes // 2:
        lanes = combine(lanes[half:], lanes[:half])
    return lanes[0]


def _exp(isa: Isa, x: Value) -> Value:
    """With x = n * ln(2) + r for a whole n, exp(x) is a polynomial in r, times a 2**n that is built from its bits."""

    def fma(*operands: Value | float) -> Value:
        return isa.fma(*(x.code.value(operand, _VECTOR) for operand in operands))

    x = x.max(LEAST_EXPONENT)
    rounder = ROUNDER + _EXPONENT_BIAS
    biased = fma(x, 1 / math.log(2), rounder)
    n = biased - rounder
    r = fma(n, -LN2_LOW, fma(n, -LN2_HIGH, x))
    total = x.code.value(EXP_TERMS[-1], _VECTOR)
    for term in reversed(EXP_TERMS[:-1]):
        total = fma(total, r, term)
    return total * (biased.view(I32) << _FRACTION_BITS).view(F32)


def to_scores(isa: Isa, row: Value, start: Value, end: Value, scale: Value, bias: Value | None) -> Value:
    """Scales a row's products and adds their bias, in place, and gives the greatest of these scores.

    The lanes before `start` and from `end` on become -inf, and their bias is not read.
    """
    code, scale = row.code, scale.splat(LANES)
    peak, done = code.variable(-math.inf, _VECTOR), code.variable(start & -LANES)

    def score(first: Value, is_edge: bool = False) -> Value:
        place, lanes = row + F32.size * first, code.constant(I32, range(LANES))
        wanted = (lanes >= (start - first).to(I32)) & (lanes < (end - first).to(I32)) if is_edge else None
        if bias is None:
            scores = place.load(_VECTOR) * scale
        else:
            terms = bias + F32.size * first
            added = terms.load(_VECTOR) if wanted is None else terms.load_lanes(_VECTOR, wanted)
            scores = isa.fma(place.load(_VECTOR), scale, added)
        scores = scores if wanted is None else wanted.select(scores, -math.inf)
        place.store(scores)
        return scores

    with code.when(done < start):
        peak.set(_larger(score(done.get(), is_edge=True), peak))
        done.set(done + LANES)
    with code.loop(done.get(), end - (_AT_ONCE * LANES - 1), _AT_ONCE * LANES) as first:
        greatest = code.value(-math.inf, _VECTOR)
        for offset in range(0, _AT_ONCE * LANES, LANES):
            greatest = _larger(score(first + offset), greatest)
        peak.set(_larger(greatest, peak))
        done.set(first + _AT_ONCE * LANES)
    with code.loop(done.get(), end, LANES) as first:
        peak.set(_larger(score(first, is_edge=True), peak))
    greatest = _across_lanes(_larger, peak.get())
    return (greatest == -math.inf).select(0.0, greatest)


def to_weights(isa: Isa, row: Value, start: Value, end: Value, peak: Value) -> Value:
    """Replaces each score with exp(score - peak), and gives the sum of these weights."""
    code, peak = row.code, peak.splat(LANES)
    total = code.variable(0, _VECTOR)
    with code.loop(start & -LANES, end, LANES) as first:
        place = row + F32.size * first
        weights = _exp(isa, place.load(_VECTOR) - peak)
        place.store(weights)
        total.set(weights + total)
    return _across_lanes(Value.__add__, total.get())
