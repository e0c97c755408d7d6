"""One integer product or convolution of a model, in the terms of lowp's own calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lowp._conv import Conv2d, conv2d, prepare_conv2d
from lowp._layer import Layer, prepare
from lowp._matmul import matmul
from lowp._spec.stages import Stage


class Arithmetic(NamedTuple):
    output: str  # the tensor that `stage` gives
    stored_weights: np.ndarray  # codes, laid out as the model's operator takes them
    weights: np.ndarray  # as lowp takes them
    input_zero_point: Any
    weights_zero_point: Any
    bias: np.ndarray | None
    stage: Stage
    scale: np.ndarray | None  # the real one, where the stage rounds to codes
    window: dict[str, Any] | None = None  # a convolution's stride, padding, dilation and groups
    as_input: Callable[[np.ndarray], np.ndarray] = np.asarray  # from the model's tensor to what lowp takes
    as_output: Callable[[np.ndarray], np.ndarray] = np.asarray  # and to what lowp gives; it only moves values
    is_transposed: bool = False  # so that `window` slides over what `Spread` gives

    @property
    def is_batched(self) -> bool:
        return self.window is None and self.weights.ndim > 2

    @property
    def channels(self) -> int:
        return self.weights.shape[0 if self.window else -1]

    def _keywords(self, stage: Stage) -> dict[str, Any]:
        names = ("x_zero_point", "w_zero_point") if self.window else ("a_zero_point", "b_zero_point")
        zero_points = dict(zip(names, (self.input_zero_point, self.weights_zero_point), strict=True))
        return {**zero_points, **(self.window or {}), "bias": self.bias, "output": stage}

    def prepared(self) -> Layer | Conv2d:
        return (prepare_conv2d if self.window else prepare)(self.weights, **self._keywords(self.stage))

    def run(self, x: np.ndarray, shape: tuple[int, ...], stage: Stage | None = None) -> np.ndarray:
        """From the model's input tensor to a result that is laid out as its output, of `shape`."""
        y = (conv2d if self.window else matmul)(self.as_input(x), self.weights, **self._keywords(stage or self.stage))
        result = np.empty(y.size, y.dtype)
        result[self.as_output(np.arange(y.size).reshape(shape)).ravel()] = y.ravel()
        return result.reshape(shape)


@dataclass(frozen=True)
class Spread:
    """Lays an image out so that a transposed convolution of it is a plain one, by the filters turned half round."""

    zero_point: int
    stride: Sequence[int]
    spans: Sequence[int]  # of the filters
    kept: Sequence[slice]  # of the whole result, down and across

    def __call__(self, x: np.ndarray) -> np.ndarray:
        for axis, stride, span, kept in zip((1, 2), self.stride, self.spans, self.kept, strict=True):
            places = np.arange(kept.start - span + 1, kept.stop)
            is_pixel = (places % stride == 0) & (places >= 0) & (places // stride < x.shape[axis])
            x = x.take(places // stride, axis, mode="clip")
            np.moveaxis(x, axis, 0)[~is_pixel] = self.zero_point
        return x
