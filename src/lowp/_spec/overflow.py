"""Native code says only that a sum did not fit. These functions find which one, for the error's message."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lowp._spec.problem import Problem
from lowp._spec.stages import Stage
from lowp._spec.terms import LayerTerms

_Found = tuple[tuple[int, ...], int]


def _outside(terms: LayerTerms, stage: Stage) -> _Found | None:
    low, high = stage._sum_limits
    for rows, columns in terms.pieces():
        sums = terms.sums(rows, columns)
        if (is_outside := (sums < low) | (sums > high)).any():
            row, column = np.unravel_index(is_outside.argmax(), sums.shape)
            return (*np.unravel_index(rows[row], terms.shape[:-1]), columns[column]), sums[row, column]
    return None


def _where(place: Sequence[Any], total: int) -> str:
    return f"(the sum at {list(map(int, place))} is {total})"


def _error(stage: Stage, place: Sequence[Any], total: int) -> OverflowError:
    return OverflowError(f"{stage._overflow_message} {_where(place, total)}")


def in_layer(terms: LayerTerms, stage: Stage, rank: int) -> OverflowError:
    """`rank` is the result's."""
    found = _outside(terms, stage)
    return OverflowError(stage._overflow_message) if found is None else _error(stage, found[0][-rank:], found[1])


def in_matmul(problem: Problem, a: np.ndarray, b: np.ndarray) -> OverflowError:
    (batch, m, k, n, _), weights = problem.sizes, problem.weights
    stacks = {
        "a": np.broadcast_to(a, (*batch, m, k)),
        "b": np.broadcast_to(b if b.ndim > 1 else b[:, None], (*batch, k, n)),
        "a_zero_point": np.broadcast_to(problem.a_zero_point.values, (*batch, m, 1)),
        "b_zero_point": np.broadcast_to(weights.zero_point.values, (*batch, 1, n)),
    }
    for index in np.ndindex(batch):
        one = {name: stack[index] for name, stack in stacks.items()} | {"bias": weights.bias and weights.bias.values}
        if found := _outside(LayerTerms.of_product(stacks["a"][index], one), problem.output):
            (row, column), total = found
            return _error(problem.output, [*index, *[row] * (a.ndim > 1), *[column] * (b.ndim > 1)], total)
    return OverflowError(problem.output._overflow_message)


def in_sums(sums: np.ndarray, dtype: np.dtype) -> OverflowError:
    """The error for `row_sums` or `column_sums`, whose true values in int64 are `sums`."""
    place = np.unravel_index((sums.astype(dtype) != sums).argmax(), sums.shape)
    return OverflowError(f"a sum does not fit {dtype}; use dtype=np.int64 {_where(place, int(sums[place]))}")


def in_requantize(
    problem: Problem, raw: np.ndarray, row_sums: Any, column_sums: Any, shape: tuple[int, ...]
) -> OverflowError:
    """The sums broadcast to `raw`, or are None. `shape` is the caller's, which may lack `raw`'s axes of size 1."""
    weights, (low, high) = problem.weights, problem.output._sum_limits
    bias = weights.bias and weights.bias.values
    terms = raw, bias, problem.a_zero_point.values, weights.zero_point.values, row_sums, column_sums
    operands: list[Any] = [0 if term is None else term for term in terms]
    start = 0
    # In Python's integers, since these sums can pass int64.
    for piece in np.nditer(operands, ["buffered", "external_loop", "refs_ok"], op_dtypes=[object] * 6, order="C"):
        acc, added, a_zero, b_zero, by_row, by_column = piece
        sums = acc + added - a_zero * by_column - b_zero * by_row + problem.sizes.k * a_zero * b_zero
        if (outside := np.flatnonzero((sums < low) | (sums > high))).size:
            return _error(problem.output, np.unravel_index(start + outside[0], shape), sums[outside[0]])
        start += len(sums)
    return OverflowError(problem.output._overflow_message)
