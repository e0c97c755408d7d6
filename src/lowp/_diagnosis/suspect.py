"""A device with one fault, in one of its forms and with one value."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lowp._spec.stages import Stage

OfRows = Callable[[np.ndarray], np.ndarray]  # from the numbers of some rows to (rows, columns)

EXPOSED_BY = {
    "saturating_pairs": "x at its highest code, with weights of 127, and a depth of 2",
    "wrapped_sum": "a bias of 2**31 - 1, with positive products: wrapped, the result is negative",
    "saturated_sum": "a bias of 2**31 - 1, with positive products: saturated, the result does not follow them",
    "float32_sum": "a bias of 2**24 + 1, with x at its zero point, read as a raw sum",
    "narrow_sum": "x at its highest code, with weights of 127, at depths that double",
    "no_bias": "x at its zero point, so that the bias is the whole sum",
    "input_zero_point": "x at its zero point, no bias, and weights of 127 in one channel and 0 in another",
    "output_zero_point": "weights of 0 and no bias, so that the result is the zero point",
    "short_multiplier": "docs/hardware.md's probe",
    "shift": "two biases, with x at its zero point: the results are apart by twice or half as much as they should be",
    "zero_padding": "x all at a zero point other than 0, so that only the border can change",
    "misplaced_padding": "x at its zero point, but for one pixel",
    "layout": "a result whose values all differ",
}


class Suspect(NamedTuple):
    """What is left as None is the layer's own."""

    fault: str
    wording: str = ""  # for the report, with {} for the value
    value: int | str = ""
    sums: OfRows | None = None
    stage: Stage | None = None
    scale: np.ndarray | None = None  # the real one of `stage`, if that is known
    results: OfRows | None = None  # the device's, put back in the layer's order


def remembered(function: OfRows) -> OfRows:
    """Keeps the result for the last array of rows, which many suspects ask for in turn."""
    last: list[np.ndarray] = []

    def of_rows(rows: np.ndarray) -> np.ndarray:
        if not last or last[0] is not rows:
            last[:] = rows, function(rows)
        return last[1]

    return of_rows
