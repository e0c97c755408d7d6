"""The work behind `lowp check`. Each format cuts its layers out as `Part`s, and `compare` runs those everywhere."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np


class Part(NamedTuple):
    """One layer of a model."""

    name: str
    operator: str
    inputs: list[str]  # the model's tensors that it reads
    cut: Callable[[Mapping[str, np.ndarray]], bytes]  # a model of it alone, for such inputs
