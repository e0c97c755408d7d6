"""How work on constants, such as packing weights, comes to be done once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

Result = TypeVar("Result")


def remember_last(function: Callable[..., Result]) -> Callable[..., Result]:
    """`function`, skipped when its arguments are those of the call before. Arrays are compared by identity.

    That is sound because no operator writes to its inputs, a constant is the same object in every run,
    and a feed is a new object in every run (see `_feeds`).
    """
    last: tuple[tuple[Any, ...], Result] | None = None

    def remembered(*arguments: Any) -> Result:
        nonlocal last
        entry = last  # read once: another thread may replace it
        if entry is None or not all(map(_same, entry[0], arguments)):
            last = entry = arguments, function(*arguments)
        return entry[1]

    return remembered


def _same(old: object, new: object) -> bool:
    holds_arrays = np.ndarray | list
    return old is new or (not isinstance(old, holds_arrays) and not isinstance(new, holds_arrays) and old == new)
