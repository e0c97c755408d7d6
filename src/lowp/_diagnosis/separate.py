"""Inputs that tell apart roundings which all fit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

import numpy as np

from lowp._diagnosis.roundings import Form, held_scale
from lowp._spec.checks import INT32
from lowp._spec.stages import CodeStage

_MOST_SUMS = 2**17
_CODES_TRIED = 256
_FRACTIONS = (0.5, 0.25, 0)  # of a code
_NUDGES = (0, -1, 1)  # of a sum


def _beside_boundaries(stage: CodeStage, columns: int) -> np.ndarray:
    """(sums, columns): those whose scaled values are nearest to whole numbers and to ties, small ones first."""
    low, high = np.subtract(stage._code_limits, getattr(stage, "zero_point", 0))
    sums_per_code = len(_FRACTIONS) * len(_NUDGES)
    count = max(min(_CODES_TRIED, _MOST_SUMS // (sums_per_code * columns)), 4)
    codes = np.unique(np.r_[np.linspace(low, high, count).round(), -2:3])
    targets = (codes[np.argsort(np.abs(codes))][:, None] + _FRACTIONS).reshape(-1, 1, 1)
    scale = np.broadcast_to(np.asarray(held_scale(stage)), columns).clip(2**-40)
    sums = np.rint(targets / scale) + np.array(_NUDGES)[:, None] - getattr(stage, "offset", 0)
    return sums.reshape(-1, columns).clip(*INT32).astype(np.int64)


def roundings_apart(forms: Mapping[str, Sequence[Form]], stage: CodeStage, columns: int) -> Iterator[str]:
    sums = _beside_boundaries(stage, columns)
    results = {name: np.array([form(sums) for form in some]) for name, some in forms.items()}
    # A sum counts only where the precision of the scale plays no part.
    is_sure = {name: (codes == codes[0]).all(axis=0) for name, codes in results.items()}
    apart = {
        (one, other): is_sure[one] & is_sure[other] & (results[one][0] != results[other][0])
        for one, other in combinations(forms, 2)
    }
    while apart and (votes := np.sum(list(apart.values()), axis=0)).any():
        place = np.unravel_index(votes.argmax(), votes.shape)
        codes = ", ".join(f"{name} {results[name][0][place]}" for name in forms if is_sure[name][place])
        yield f"x at its zero point, with a bias of {sums[place]} in channel {place[1]}, gives: {codes}"
        apart = {pair: differs for pair, differs in apart.items() if not differs[place]}
    if apart:
        unsettled = [name for name in forms if any(name in pair for pair in apart)]
        yield f"at these scales, no sum tried tells all of {', '.join(unsettled)} apart; try docs/hardware.md's probe"
