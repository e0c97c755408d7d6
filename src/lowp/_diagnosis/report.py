"""What `diagnose` found, and its wording."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

_MOST_RUNS = 8


def runs(numbers: Sequence[int]) -> str:
    """Ascending numbers, such as "0-7, 9"."""
    found = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in found[:_MOST_RUNS]]
    return ", ".join(texts) + (f", ... ({len(numbers)} in all)" if len(found) > _MOST_RUNS else "")


@dataclass(frozen=True, repr=False)
class Report:
    """`exact` says whether the observed result is the layer's, and `causes` names each arithmetic that gives it."""

    exact: bool
    causes: list[str]
    _summary: str  # the causes, in short
    _values: dict[str, str]  # for each fault among them that has a value, those that fit
    _counts: str
    _places: list[tuple[list[int], Any, Any, int]]  # with the observed and expected results, and the sum
    _nearest: list[tuple[str, int, str]]  # with how many results each gets wrong, and its fault's value
    _by_channel: dict[str, list[int]]
    _remark: str  # shown only if no cause fits
    _advice: list[str]

    def _lines(self) -> Iterator[str]:
        yield self._counts
        for place, observed, expected, total in self._places:
            yield f"  at {place}: observed {observed}, expected {expected}, from the sum {total}"
        if self._advice:
            yield f"Several causes fit: {self._summary}. To tell them apart:"
            yield from (f"  {line}" for line in self._advice)
        elif self.causes:
            yield f"Cause: {self._summary}."
        else:
            yield f"No one cause gives every result. {self._remark}".rstrip()
            yield from (f"  {cause} fits channels {runs(channels)}" for cause, channels in self._by_channel.items())
        yield from (f"For {fault}, {values}." for fault, values in self._values.items())
        if self._nearest:
            misses = (f"{cause} ({wrong:,} wrong{value and ' if '}{value})" for cause, wrong, value in self._nearest)
            yield f"Nearest misses: {', '.join(misses)}."

    def __repr__(self) -> str:
        return "\n".join(self._lines())
