"""The sums that a faulty device forms, as (rows, columns). A fault has a form for each place where it can strike."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from lowp._diagnosis.terms import Terms, steps
from lowp._spec.checks import INT16, limits

EXPOSED_BY = {
    "saturating_pairs": "x at its highest code, with weights of 127, and a depth of 2",
    "wrapped_sum": "a bias of 2**31 - 1, with positive products: wrapped, the result is negative",
    "saturated_sum": "a bias of 2**31 - 1, with positive products: saturated, the result does not follow them",
    "float32_sum": "a bias of 2**24 + 1, with x at its zero point, read as a raw sum",
    "zero_padding": "x all at a zero point other than 0, so that only the border can change",
}
_WHOLE_IN_FLOAT32 = 2**24
_PAIRS_AT_ONCE = 512


def _assembled(terms: Terms, piece: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
    result = np.empty((terms.x_zero_point.size, terms.b.shape[1]), np.int64)
    for rows, columns in terms.pieces():
        result[np.ix_(rows, columns)] = piece(rows, columns)
    return result


def exact_sums(terms: Terms) -> np.ndarray:
    return _assembled(terms, terms.sums)


def can_saturate(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Whether some two uint8 codes, times these int8 weights, add up to more than int16 holds."""
    pair = np.array([first, second], np.int32)
    return (255 * pair.clip(0).sum(0) > INT16[1]) | (255 * pair.clip(None, 0).sum(0) < INT16[0])


def pair_starts(depth: int, run: int) -> np.ndarray:
    """The first term of each pair, where pairing starts afresh every `run` terms."""
    return (np.arange(0, depth, max(run, 1))[:, None] + np.arange(0, run - 1, 2)).ravel()


def _lost_in_pairs(terms: Terms, starts: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """x86's pmaddubsw takes uint8 by int8, so libraries move other codes by 128."""
    lost = np.zeros((len(columns), len(rows)), np.int64)
    x_offset, b_offset = 128 * (terms.x.dtype == np.int8), 128 * (terms.b.dtype == np.uint8)
    for some in steps(len(starts), _PAIRS_AT_ONCE):
        ks = starts[some], starts[some] + 1
        a0, a1 = ((terms.codes(rows, k, columns[0]) + x_offset).T.astype(np.int32, order="C") for k in ks)
        b0, b1 = (terms.b[np.ix_(k, columns)].astype(np.int32) - b_offset for k in ks)
        for i, is_at_risk in enumerate(can_saturate(b0, b1)):
            pairs = b0[i, is_at_risk, None] * a0[i] + b1[i, is_at_risk, None] * a1[i]
            lost[is_at_risk] += pairs - pairs.clip(*INT16)
    return lost.T


def _running_in_float32(terms: Terms, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Without the bias."""
    if np.max(sum(np.abs(a) @ np.abs(b) for a, b in terms.centred(rows, columns))) <= _WHOLE_IN_FLOAT32:
        return terms.sums(rows, columns) - terms.bias[columns]
    sums = np.zeros((len(rows), len(columns)), np.float32)
    for a, b in terms.centred(rows, columns):
        for a_column, b_row in zip(a.T, b, strict=True):
            sums += np.outer(a_column, b_row).astype(np.float32)
    return sums.astype(np.int64)


def _through_float32(sums: np.ndarray) -> np.ndarray:
    return sums.astype(np.float32).astype(np.int64)


def faulty_sums(terms: Terms, exact: np.ndarray, register: np.dtype) -> Iterator[tuple[str, np.ndarray]]:
    """Each fault's name with its sums, once for each of its forms. `register` is the dtype that holds a sum."""
    depth, (low, high) = len(terms.b), limits(register)
    if terms.x.itemsize == 1:
        for run in {depth, terms.channels if terms.channels % 2 else depth}:
            lost = _assembled(terms, partial(_lost_in_pairs, terms, pair_starts(depth, run)))
            yield "saturating_pairs", exact - lost
    yield "wrapped_sum", exact.astype(register).astype(np.int64)
    uncentred = terms._replace(x_zero_point=np.broadcast_to(0, terms.shape[:-1]), b_zero_point=0 * terms.b_zero_point)
    raw = _assembled(terms, partial(uncentred.sums, padding=next(terms.x_zero_point.flat, 0))) - terms.bias
    for held in (exact, exact - terms.bias, raw):  # what is left out is added afterwards
        yield "saturated_sum", exact - held + held.clip(low, high)
        yield "float32_sum", exact - held + _through_float32(held)
    running = _assembled(terms, partial(_running_in_float32, terms))
    yield "float32_sum", running + terms.bias
    yield "float32_sum", _through_float32(running + _through_float32(terms.bias))
    if terms.window:
        yield "zero_padding", _assembled(terms, partial(terms.sums, padding=0))
