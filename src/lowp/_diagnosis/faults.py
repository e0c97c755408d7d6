"""The sums that a faulty device forms. A fault has a form for each place where it can strike."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from lowp._diagnosis.suspect import OfRows, Suspect, remembered
from lowp._spec.checks import INT16, limits
from lowp._spec.terms import LayerTerms, steps

_WHOLE_IN_FLOAT32 = 2**24
_PAIRS_AT_ONCE = 512
_SUMS_AT_ONCE = 2**15
_WIDTHS = range(8, 32)
_NARROWEST_RUNNING = 12
_ZERO_POINT_REACH = 255


def _assembled(terms: LayerTerms, piece: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> OfRows:
    def of_rows(rows: np.ndarray) -> np.ndarray:
        result = np.empty((len(rows), terms.b.shape[1]), np.int64)
        for some, columns in terms.pieces(len(rows)):
            result[np.ix_(some, columns)] = piece(rows[some], columns)
        return result

    return remembered(of_rows)


def exact_sums(terms: LayerTerms) -> np.ndarray:
    return _assembled(terms, terms.sums)(np.arange(terms.x_zero_point.size))


def can_saturate(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Whether some two uint8 codes, times these int8 weights, add up to more than int16 holds."""
    pair = np.array([first, second], np.int32)
    return (255 * pair.clip(0).sum(0) > INT16[1]) | (255 * pair.clip(None, 0).sum(0) < INT16[0])


def pair_starts(depth: int, run: int) -> np.ndarray:
    """The first term of each pair, where pairing starts afresh every `run` terms."""
    return (np.arange(0, depth, max(run, 1))[:, None] + np.arange(0, run - 1, 2)).ravel()


def _lost_in_pairs(terms: LayerTerms, starts: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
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


def _running_in_float32(terms: LayerTerms, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The sums, without the bias, as a device that accumulates in float32 would have them."""
    if np.max(sum(np.abs(a) @ np.abs(b) for a, b in terms.centred(rows, columns))) <= _WHOLE_IN_FLOAT32:
        return terms.sums(rows, columns) - terms.bias[columns]
    sums = np.zeros((len(rows), len(columns)), np.float32)
    for a, b in terms.centred(rows, columns):
        for a_column, b_row in zip(a.T, b, strict=True):
            sums += np.outer(a_column, b_row).astype(np.float32)
    return sums.astype(np.int64)


def _through_float32(sums: np.ndarray) -> np.ndarray:
    return sums.astype(np.float32).astype(np.int64)


def _wrapped(bits: int, sums: np.ndarray) -> np.ndarray:
    return sums << 64 - bits >> 64 - bits


def _saturated(bits: int, sums: np.ndarray) -> np.ndarray:
    return sums.clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _saturated_at_each_step(terms: LayerTerms, bits: int, start: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The register starts at `start`, and the rest of the bias is added afterwards."""
    parts = []
    for some in steps(len(rows), max(_SUMS_AT_ONCE // len(start), 1)):
        sums = np.tile(start, (len(some), 1))
        for products in terms.products(rows[some]):
            sums += products
            np.minimum(sums, 2 ** (bits - 1) - 1, out=sums)
            np.maximum(sums, -(2 ** (bits - 1)), out=sums)
        parts.append(sums)
    return np.concatenate(parts) + terms.bias - start


class SumFaults:
    """The suspects whose sums are not `exact`. `register` is the dtype that should hold a sum."""

    def __init__(self, terms: LayerTerms, exact: np.ndarray, register: np.dtype) -> None:
        self._terms, self._register = terms, register
        self._exact: OfRows = remembered(lambda rows: exact[rows])
        uncentred = terms._replace(
            x_zero_point=np.broadcast_to(0, terms.shape[:-1]), b_zero_point=0 * terms.b_zero_point, bias=0 * terms.bias
        )
        # What the register may hold. The rest of the sum is added afterwards.
        self._held: dict[str, OfRows] = {
            "": self._exact,
            " before the bias": lambda rows: self._exact(rows) - terms.bias,
            " before the zero points": _assembled(terms, partial(uncentred.sums, padding=terms.x_zero_point.flat[0])),
        }

    def suspects(self, sample: np.ndarray) -> Iterator[Suspect]:
        """The rows of `sample` show the fault, so a register that they do not fill is not to blame."""
        yield from self._in_32_bits()
        yield from self._narrow(sample)
        yield from self._zero_points()
        yield from self._paddings()
        if self._terms.bias.any():
            yield Suspect("no_bias", sums=self._held[" before the bias"])

    def _changed(self, held: OfRows, change: Callable[[np.ndarray], np.ndarray]) -> OfRows:
        return lambda rows: self._exact(rows) - held(rows) + change(held(rows))

    def _in_32_bits(self) -> Iterator[Suspect]:
        terms, exact, depth = self._terms, self._exact, len(self._terms.b)
        if terms.x.itemsize == 1:
            for run in {depth, terms.channels if terms.channels % 2 else depth}:
                lost = _assembled(terms, partial(_lost_in_pairs, terms, pair_starts(depth, run)))
                yield Suspect("saturating_pairs", sums=self._changed(lost, np.zeros_like))
        yield Suspect("wrapped_sum", sums=lambda rows: exact(rows).astype(self._register).astype(np.int64))
        for held in self._held.values():
            yield Suspect("saturated_sum", sums=self._changed(held, lambda sums: sums.clip(*limits(self._register))))
            yield Suspect("float32_sum", sums=self._changed(held, _through_float32))
        running = _assembled(terms, partial(_running_in_float32, terms))
        yield Suspect("float32_sum", sums=lambda rows: running(rows) + terms.bias)
        yield Suspect("float32_sum", sums=lambda rows: _through_float32(running(rows) + _through_float32(terms.bias)))

    def _narrow(self, sample: np.ndarray) -> Iterator[Suspect]:
        terms = self._terms
        for place, held in self._held.items():
            if place and np.array_equal(held(sample), self._exact(sample)):
                continue
            for verb, change in (("wraps", _wrapped), ("saturates", _saturated)):
                for bits in _WIDTHS:
                    sums = self._changed(held, partial(change, bits))
                    yield Suspect("narrow_sum", f"the sum {verb} in {{}} bits{place}", bits, sums=sums)
        running, peak = np.zeros_like(self._exact(sample)), 0
        for products in terms.products(sample):
            running += products
            peak = max(peak, int(np.abs(running).max()))
        starts = {"": terms.bias} | ({" before the bias": 0 * terms.bias} if terms.bias.any() else {})
        for place, start in starts.items():
            widest = min((peak + int(np.abs(start).max())).bit_length(), _WIDTHS[-1])
            for bits in range(_NARROWEST_RUNNING, widest + 1):
                sums = partial(_saturated_at_each_step, terms, bits, start)
                yield Suspect("narrow_sum", f"the sum saturates in {{}} bits at each step{place}", bits, sums=sums)

    def _zero_points(self) -> Iterator[Suspect]:
        terms = self._terms
        column_sums = terms.b.sum(axis=0, dtype=np.int64) - len(terms.b) * terms.b_zero_point
        # What each sum gains when the zero point is 1 less.
        slopes: dict[str, OfRows] = {"": lambda rows: column_sums}
        if terms.window and terms.window.pads(*terms.x.shape[1:3]):
            lowered = terms._replace(x_zero_point=terms.x_zero_point - 1)
            moved = _assembled(terms, lowered.sums)
            inside = remembered(lambda rows: moved(rows) - self._exact(rows))
            slopes = {"": inside, ", but the padding is right": slopes[""]}
        own = remembered(terms.zero_points)

        def sums(slope: OfRows, zero_point: int, rows: np.ndarray) -> np.ndarray:
            return self._exact(rows) + (own(rows) - zero_point) * slope(rows)

        first, reach = int(terms.x_zero_point.flat[0]), range(-_ZERO_POINT_REACH, _ZERO_POINT_REACH + 1)
        for remark, slope in slopes.items():
            for value in sorted({-first, *reach, *(first + step for step in reach)}):
                wording = f"the input's zero point is {{}}{remark}"
                yield Suspect("input_zero_point", wording, value, sums=partial(sums, slope, value))

    def _paddings(self) -> Iterator[Suspect]:
        terms, window = self._terms, self._terms.window
        if window is None or not window.pads(*terms.x.shape[1:3]):
            return
        yield Suspect("zero_padding", sums=_assembled(terms, partial(terms.sums, padding=0)))
        down, across = (window.padding_for(axis, terms.x.shape[1 + axis]) for axis in (0, 1))
        for padding in dict.fromkeys([(down[::-1], across[::-1]), (down[::-1], across), (down, across[::-1])]):
            if padding != (down, across):
                sums = _assembled(terms, terms._replace(window=window._replace(padding=padding)).sums)
                yield Suspect("misplaced_padding", "the padding is {}", str(padding), sums=sums)
