"""A convolution from floats to floats, as one native plan for all sizes of image."""

from __future__ import annotations

import numpy as np

from lowp._cache import Cache
from lowp._cpu import Team
from lowp._graph import build
from lowp._graph.functions import round_to_codes
from lowp._graph.model import Model
from lowp._graph.primitives import FLOAT32, INT32, UINT8
from lowp._graph.runner import MAX_SEGMENTS
from lowp._graph.sizes import Trace
from lowp._graph.tensor import Tensor, constant, maximum, minimum, placeholder, select
from lowp._spec.window import Window


def _quantize_each(images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """uint8 codes, and each image's scale and zero point. An image with NaN or infinity has a scale of NaN."""
    values = build.reshape(images, (images.shape[0], -1))
    low = minimum(build.reduce("min", values, [1]), 0)
    high = maximum(build.reduce("max", minimum(values, np.inf), [1]), 0)  # which turns NaN into infinity
    step = high / 255 - low / 255  # their difference could overflow
    scale = select(step < np.inf, maximum(step, np.finfo(np.float32).tiny), np.nan)
    zero_point = round_to_codes(-low / scale, 0, UINT8)
    codes = build.reshape(round_to_codes(values * (1 / scale), zero_point, UINT8), images.shape)
    return codes, build.reshape(scale, (-1, 1, 1, 1)), build.reshape(zero_point, (-1, 1, 1, 1))


class ImageConvolution:
    """`filters` are int8 (N, height, width, channels in a group), and images are NHWC."""

    def __init__(
        self, filters: np.ndarray, scale: np.ndarray, bias: np.ndarray | None, window: Window, groups: int
    ) -> None:
        self._filters, self._scale, self._bias, self._window, self._groups = filters, scale, bias, window, groups
        self._filter_sums = filters.sum(axis=(1, 2, 3), dtype=np.int32)
        self._models: Cache[int, Model] = Cache(MAX_SEGMENTS)

    def run(self, images: np.ndarray, team: Team) -> np.ndarray:
        images = np.ascontiguousarray(images, np.float32)
        if not len(images):
            sizes = (self._window.outputs(axis, images.shape[1 + axis]) for axis in (0, 1))
            return np.empty((0, *sizes, len(self._filters)), np.float32)
        for model in self._models.newest:
            if (results := model.try_run(team, images)) is not None:
                return results[0]
        trace = Trace()
        open_sizes = map(trace.symbol, ("batch", "height", "width"), images.shape)
        source = placeholder("input", (*open_sizes, images.shape[3]), FLOAT32)
        return self._models.add(Model([source], [self._graph(source)], trace)).run(images, team=team)[0]

    def _graph(self, images: Tensor) -> Tensor:
        """Filters are packed for one zero point, here 0. Each image's own comes in by its padding, and after."""
        codes, scale, zero_point = _quantize_each(images)
        window = self._window
        assert window.padding
        if any(map(any, window.padding)):
            codes = build.pad(codes - zero_point, [(0, 0), *window.padding, (0, 0)], 0) + zero_point  # these wrap
        sums = build.convolution(
            codes, constant(self._filters), stride=window.stride, dilation=window.dilation, groups=self._groups
        )
        result = (sums - zero_point.cast(INT32) * self._filter_sums).cast(FLOAT32) * (scale * self._scale)
        return result if self._bias is None else result + self._bias
