"""A convolution from floats to floats, as one native program for each shape."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from lowp._cpu import models as cpu
from lowp._graph import build, ops
from lowp._graph.functions import round_to_codes
from lowp._graph.fusion import Call
from lowp._graph.lowering import Lowering, _Operator
from lowp._graph.primitives import FLOAT32, INT32, UINT8
from lowp._graph.schedule import Schedule
from lowp._graph.tensor import Tensor, constant, maximum, minimum, placeholder, select
from lowp._spec.window import Window

_MOST_PROGRAMS = 64


class _SharingFilters(Lowering):
    """A graph is for one size of image, but all sizes can use the same packed filters."""

    def __init__(self, schedule: Schedule, shared: list[_Operator]) -> None:
        self._shared = shared
        super().__init__(schedule)

    def _convolution(self, call: Call, op: ops.Convolution) -> _Operator:
        if not self._shared:
            self._shared.append(super()._convolution(call, op))
        return self._shared[0]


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
        self._shared: list[_Operator] = []
        self._programs: dict[Hashable, cpu.Executable] = {}

    def run(self, images: np.ndarray, team: cpu.Team) -> np.ndarray:
        images, key = np.ascontiguousarray(images, np.float32), (images.shape, team)
        program = self._programs.get(key)
        while program is None or (results := program.run([images])) is None:  # as after `set_num_threads`
            source = placeholder("input", images.shape, FLOAT32)
            if not len(images):
                sizes = (self._window.outputs(axis, images.shape[1 + axis]) for axis in (0, 1))
                return np.empty((0, *sizes, len(self._filters)), np.float32)
            program = _SharingFilters(Schedule([source], [self._graph(source)]), self._shared).executable({}, team)
            self._programs = dict([*self._programs.items(), (key, program)][-_MOST_PROGRAMS:])
        return results[0]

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
