"""Conv and ConvTranspose in float32, which take in a clip that follows them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from lowp._graph import build
from lowp._graph.operators.float_convolution import UNBOUNDED, float_convolution, transposed_float_convolution
from lowp._graph.sizes import Shape
from lowp._graph.tensor import Tensor
from lowp.onnx._node import Node
from lowp.onnx._translate.movement import as_images, channels_first
from lowp.onnx._translate.values import Deferred, NoGraphForm, Value, known, real, tensor
from lowp.onnx._windows import kept_plane, plane, window_axes


@dataclass(eq=False)
class Convolved(Deferred):
    convolve: Callable[..., Tensor]  # takes `bounds`, and gives NHWC images
    sizes: Shape  # in ONNX's layout
    bounds: tuple[float, float] = UNBOUNDED

    @property
    def shape(self) -> Shape:
        return self.sizes

    def clipped(self, low: float, high: float) -> Convolved | None:
        return replace(self, bounds=(low, high)) if self.bounds == UNBOUNDED else None

    def build(self) -> Tensor:
        batch, channels, *pixels = self.sizes
        return channels_first(build.reshape(self.convolve(bounds=self.bounds), (batch, *pixels, channels)))


def _constant(value: Value) -> np.ndarray:
    array = real(value).value
    if array is None or not array.size:
        raise NoGraphForm
    return array


def _by_output_channel(w: np.ndarray, groups: int) -> np.ndarray:
    """ConvTranspose's filters, with their axes as Conv has them."""
    if groups < 1 or len(w) % groups:
        raise ValueError(f"group must divide the {len(w)} input channels of the weights, which {groups} does not")
    return w.reshape(groups, -1, *w.shape[1:]).swapaxes(1, 2).reshape(groups * w.shape[1], -1, *w.shape[2:])


def convolved(node: Node, x: Value, w: Value, bias: Value | None) -> Convolved:
    if w.ndim not in (3, 4):
        raise NoGraphForm
    filters, groups, images = _constant(w), node.attribute("group", 1), real(x)
    axes = window_axes(node, x.shape[2:], filters.shape[2:])
    function: Callable[..., Tensor] = float_convolution
    geometry: dict[str, Any] = plane(axes)
    if node.kind == "ConvTranspose":
        function, geometry = transposed_float_convolution, kept_plane(node, axes, x.shape[2:])
        filters = _by_output_channel(filters, groups)
    terms = known(as_images(tensor(filters))), None if bias is None else _constant(bias)
    convolve = partial(function, as_images(images), *terms, groups=groups, **geometry)
    batch, *pixels, channels = convolve().shape
    return Convolved(convolve, (batch, channels, *pixels[-len(axes) :]))
