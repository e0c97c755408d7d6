"""A layer's filters, and all that the algorithms derive from them, each made once.

*Centred* filters have had their own zero point subtracted.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import numpy as np

from lowp._cpu import memory
from lowp._cpu.kernels.base import Microkernel
from lowp._cpu.ops.columnwise import PackedColumnwise
from lowp._cpu.ops.epilogue import WeightTerms, flip_shift, packed_stage
from lowp._cpu.ops.parcels import MOST_COLUMNS_AT_ONCE
from lowp._cpu.ops.product.weights import PackedWeights
from lowp._spec.checks import limits
from lowp._spec.problem import Weights
from lowp._spec.stages import Stage
from lowp._spec.window import Window


class FilterStore:
    """It keeps `w`, shaped (out_channels, height, width, channels), until a packed form can give that back."""

    def __init__(
        self,
        w: np.ndarray,
        weights: Weights,
        groups: int,
        image_zero: int,
        stage: Stage,
        pack: Callable[[Microkernel, np.ndarray], PackedWeights],
    ) -> None:
        self.shape = w.shape
        self.out_channels = w.shape[0]
        self.channels = w.shape[3]  # that each group takes in
        self.weights = weights
        self.groups = groups
        self.image_zero = image_zero
        self.stage = stage
        self.pack = pack
        self._source: np.ndarray | Callable[[], np.ndarray] = w
        self._made: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """What `make` gave the first time that this key was asked for."""
        return self._made[key] if key in self._made else self._made.setdefault(key, make())

    @property
    def nbytes(self) -> int:
        terms = vars(self).get("terms")  # without making them
        parts = [self._source, terms and terms.parcel, *self._made.values()]
        return sum(getattr(part, "nbytes", 0) for part in parts)

    def unpack(self) -> np.ndarray:
        source = self._source
        return source() if callable(source) else source

    def drop_original(self, rebuild: Callable[[], np.ndarray]) -> None:
        """Frees `w`, now that `rebuild` can make it again from a packed form."""
        self._source = rebuild

    def centred(self) -> np.ndarray:
        w = self.unpack()
        zero_point = self.weights.zero_point
        return w if zero_point.is_zero else w - zero_point.values.reshape(-1, 1, 1, 1)

    def centred_rows(self) -> np.ndarray:
        """A row for each output channel."""
        centred = self.centred()
        return centred.reshape(self.out_channels, math.prod(centred.shape[1:]))  # either may be 0

    @cached_property
    def centred_range(self) -> tuple[int, int]:
        if self.weights.zero_point.is_zero and self.weights.dtype == np.int8:
            return limits(self.weights.dtype)
        centred = self.centred()
        return int(centred.min(initial=0)), int(centred.max(initial=0))

    @property
    def _bias(self) -> np.ndarray | int:
        return self.weights.bias.values if self.weights.bias else 0

    def sum_range(self, image_dtype: np.dtype) -> tuple[int, int]:
        """The least and the greatest sum, with its bias, that any image of this dtype can give."""

        def find() -> tuple[int, int]:
            low, high = limits(image_dtype)
            low = min(low - self.image_zero, 0)  # a padded pixel counts as 0
            high = max(high - self.image_zero, 0)
            centred = self.centred_rows()
            positive = np.maximum(centred, 0).sum(axis=1, dtype=np.int64)
            negative = np.minimum(centred, 0).sum(axis=1, dtype=np.int64)
            least = self._bias + positive * low + negative * high
            greatest = self._bias + positive * high + negative * low
            return int(least.min(initial=0)), int(greatest.max(initial=0))

        return self.once(("bounds", image_dtype), find)

    def starts(self, zero: int) -> np.ndarray:
        """What each channel's sums start from: the bias, less the share of the image's zero point, `zero`."""
        return self._bias - zero * self.centred_rows().sum(axis=1, dtype=np.int32).astype(np.int64)

    def columnwise(self, zero: int, wide: bool) -> PackedColumnwise:
        """The epilogue for centred filters, and an image whose zero point is `zero` as the kernel reads it."""
        return self.once((zero, wide), lambda: PackedColumnwise.of(packed_stage(self.stage), wide, self.starts(zero)))

    @cached_property
    def terms(self) -> WeightTerms:
        """The zero point and bias for a product, which does not centre its filters."""
        return WeightTerms(self.weights, self.out_channels, flip_shift(self.weights.dtype, False))

    def owed(self, window: Window) -> np.ndarray:
        """The table from which a product corrects for its padded taps. `Borders` describes it."""

        def make() -> np.ndarray:
            n = self.out_channels
            height, width = window.size
            owed = memory.empty((height + 1) * (width + 1) * n + MOST_COLUMNS_AT_ONCE, np.int64)
            owed[:] = 0
            taps = self.centred().sum(axis=3, dtype=np.int64).reshape(n, height, width).transpose(1, 2, 0)
            corners = owed[:-MOST_COLUMNS_AT_ONCE].reshape(height + 1, width + 1, n)
            corners[1:, 1:] = self.image_zero * taps.cumsum(axis=0).cumsum(axis=1)
            return owed

        return self.once(("owed", window.size), make)
