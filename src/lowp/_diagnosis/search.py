"""Which roundings and faults give a device's results.

There are about a thousand suspects. Each is tried on a few rows that show the difference, first with the layer's own
rounding and then, if it comes close, with the others. Only the best are tried on all rows.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from lowp._diagnosis import roundings, stage_faults
from lowp._diagnosis.faults import SumFaults
from lowp._diagnosis.roundings import ROUNDINGS, Form
from lowp._diagnosis.suspect import Suspect
from lowp._spec.stages import CodeStage, Dequantize, Stage
from lowp._spec.terms import LayerTerms

ANY = ""  # the rounding of a stage that has none
Cause = tuple[str, str]  # a rounding, and a fault or ""
_SAMPLE_RESULTS, _LEAST_SAMPLE_ROWS = 2048, 4
_CLOSEST_KEPT = 8  # of each fault's suspects


def forms_of(
    stage: Stage, scale: np.ndarray | None, rows: np.ndarray, names: Iterable[str] = ROUNDINGS
) -> dict[str, list[Form]]:
    """The forms that each rounding can take, for the sums of these rows."""
    if isinstance(stage, CodeStage):
        return {name: roundings.forms(name, stage, scale) for name in names}
    if isinstance(stage, Dequantize):
        return {
            ANY: [(replace(stage, row_scale=stage.row_scale[rows]) if np.ndim(stage.row_scale) else stage).reference]
        }
    return {ANY: [lambda sums: sums]}


def _sample(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The rows that are furthest off, and others spread over all that differ."""
    half = max(_SAMPLE_RESULTS // found.shape[1], _LEAST_SAMPLE_ROWS) // 2
    differing = np.flatnonzero((found != expected).any(axis=1))
    errors = np.abs(found[differing].astype(float) - expected[differing]).max(axis=1)
    return np.union1d(differing[np.argsort(-errors)[:half]], differing[:: -(-len(differing) // half)])


class Search:
    """`wrong` has how many results each cause gets wrong in each column. A fault is listed only where it helps."""

    def __init__(
        self,
        found: np.ndarray,
        expected: np.ndarray,
        terms: LayerTerms,
        exact: np.ndarray,
        stage: Stage,
        scale: np.ndarray | None,
    ) -> None:
        self._found, self._exact, self._stage, self._scale = found, exact, stage, scale
        self._all_rows = np.arange(len(exact))
        self._own = roundings.own_rounding(stage) if isinstance(stage, CodeStage) else ANY
        self._best: dict[Cause, list[Suspect]] = {}
        self._stage_forms = forms_of(stage, scale, self._all_rows)
        plain = self._count(Suspect(""), self._all_rows, ROUNDINGS)
        self.wrong = {(rounding, ""): counts for rounding, counts in plain.items()}
        if np.array_equal(found, expected):
            return
        self._sample = sample = _sample(found, expected)
        self._plain_on_sample = self._count(Suspect(""), sample, ROUNDINGS)
        failing = [rounding for rounding, counts in plain.items() if counts.any()]
        self._try(list(stage_faults.short_multipliers(stage, scale)), [name for name in failing if name != "q15"])
        if len(failing) < len(plain):  # no other fault can pass for a rounding
            return
        sum_faults = SumFaults(terms, exact, np.dtype(np.uint32 if stage.dtype == np.uint32 else np.int32))
        by_fault: dict[str, list[Suspect]] = {}
        for suspect in chain(
            sum_faults.suspects(sample),
            self._without_float_bias(terms),
            stage_faults.suspects(stage, scale, found[sample], expected[sample]),
            stage_faults.layouts(found.reshape(terms.shape)),
        ):
            by_fault.setdefault(suspect.fault, []).append(suspect)
        for suspects in by_fault.values():
            self._try(self._closest(suspects), failing)

    def values(self, causes: Sequence[Cause]) -> str:
        """In words, the values with which these causes do best."""
        by_wording: dict[str, dict[str, None]] = {}
        for suspect in (suspect for cause in causes for suspect in self._best.get(cause, ()) if suspect.wording):
            by_wording.setdefault(suspect.wording, {})[str(suspect.value)] = None
        return "; or ".join(wording.format(" or ".join(values)) for wording, values in by_wording.items())

    def _without_float_bias(self, terms: LayerTerms) -> list[Suspect]:
        if not isinstance(self._stage, Dequantize) or self._stage.float_bias is None:
            return []
        stage = replace(self._stage, float_bias=None)
        return [Suspect("no_bias", sums=lambda rows: self._exact[rows] - terms.bias, stage=stage)]

    def _sums_and_results(self, suspect: Suspect, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sums = suspect.sums(rows) if suspect.sums else self._exact[rows]
        return sums, suspect.results(rows) if suspect.results else self._found[rows]

    def _forms(self, suspect: Suspect, rows: np.ndarray, names: Iterable[str]) -> dict[str, list[Form]]:
        if suspect.stage is not None:
            return forms_of(suspect.stage, suspect.scale, rows, names)
        if isinstance(self._stage, CodeStage):  # whose forms are slow to make, and the same for any rows
            return {name: self._stage_forms[name] for name in names}
        return forms_of(self._stage, self._scale, rows, names)

    def _count(self, suspect: Suspect, rows: np.ndarray, names: Iterable[str]) -> dict[str, np.ndarray]:
        """By rounding, the wrong results in each column. Each channel's scale may be held in its own precision."""
        (sums, results), wrong = self._sums_and_results(suspect, rows), {}
        scale_is_shared = np.ndim(roundings.held_scale(self._stage)) == 0  # type: ignore[arg-type]
        for rounding, forms in self._forms(suspect, rows, names).items():
            counts = np.array([(form(sums) != results).sum(axis=0) for form in forms])
            wrong[rounding] = counts[counts.sum(axis=1).argmin()] if scale_is_shared else counts.min(axis=0)
        return wrong

    def _closest(self, suspects: list[Suspect]) -> list[Suspect]:
        """Roundings are within a code of each other, so any one of them shows which suspects are close."""
        exact, distances = self._exact[self._sample], {}
        for index, suspect in enumerate(suspects):
            sums, results = self._sums_and_results(suspect, self._sample)
            if suspect.stage is None and not suspect.results and np.array_equal(sums, exact):
                continue
            form = self._forms(suspect, self._sample, [self._own])[self._own][0]
            errors = np.abs(form(sums).astype(float) - results)
            distances[index] = np.count_nonzero(errors > 1), errors.sum()
        return [suspects[index] for index in sorted(sorted(distances, key=distances.__getitem__)[:_CLOSEST_KEPT])]

    def _try(self, suspects: list[Suspect], names: list[str]) -> None:
        """On all rows, those suspects of one fault that fit the sample, or else the one that comes nearest."""
        helping = {
            (index, rounding): counts.sum()
            for index, suspect in enumerate(suspects)
            for rounding, counts in self._count(suspect, self._sample, names).items()
            if counts.sum() < self._plain_on_sample[rounding].sum() or not counts.any()
        }
        chosen = [pair for pair, wrong in helping.items() if not wrong]
        if helping and not chosen:
            chosen = [min(helping, key=helping.__getitem__)]
        for index in dict.fromkeys(index for index, _ in chosen):
            its_roundings = [rounding for other, rounding in chosen if other == index]
            for rounding, counts in self._count(suspects[index], self._all_rows, its_roundings).items():
                self._record(rounding, suspects[index], counts)

    def _record(self, rounding: str, suspect: Suspect, counts: np.ndarray) -> None:
        cause = rounding, suspect.fault
        fewest = self.wrong.get(cause, self.wrong[rounding, ""]).sum()
        if counts.sum() < fewest:
            self.wrong[cause], self._best[cause] = counts, [suspect]
        elif counts.sum() == fewest and cause in self._best:
            self._best[cause].append(suspect)
