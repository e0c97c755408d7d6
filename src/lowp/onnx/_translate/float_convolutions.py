"""Conv and ConvTranspose in float32, which take in a clip that follows them, and STFT as such a convolution."""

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
from lowp.onnx._translate.table import translates
from lowp.onnx._translate.values import Deferred, NoGraphForm, Value, integers, known, real, tensor
from lowp.onnx._windows import kept_plane, plane, window_axes

_LONGEST_FRAME = 2048  # the filters grow as its square
_TRACE_OF_A_TURN = 2.0**-40  # in radians: far under the rounding of float32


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
    filters = _constant(w)
    groups = node.attribute("group", 1)
    images = real(x)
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


def _waves(bins: int, taps: int) -> np.ndarray:
    """(bins, 2, taps): the real and imaginary parts of a Fourier transform's rows."""
    angles = np.outer(np.arange(bins), np.arange(taps)) % taps * (-2 * np.pi / taps)
    cosines, sines = np.cos(angles), np.sin(angles)
    # A negative real bin has the phase pi in torch. The atan2 that torch exports gives -pi unless the imaginary part
    # is above 0, which in onnxruntime is left to rounding. Turning such bins by a trace settles it as in torch.
    is_real = 2 * np.arange(bins) % taps == 0
    sines[is_real] = -_TRACE_OF_A_TURN * cosines[is_real]
    return np.stack([cosines, sines], 1)


@translates("STFT")
def stft(node: Node, signal: Value, step: Value, window: Value | None = None, length: Value | None = None) -> Value:
    """Of real signals. torch leaves off their last axis, and onnxruntime allows that."""
    weights = None if window is None else _constant(window)
    taps = integers(length)[0] if length is not None else 0 if weights is None else weights.size
    is_real = signal.ndim > 1 and signal.shape[2:] in ((), (1,))
    if not is_real or not 0 < taps <= _LONGEST_FRAME or (weights is not None and weights.shape != (taps,)):
        raise NoGraphForm
    bins = taps // 2 + 1 if node.attribute("onesided", 1) else taps
    waves = _waves(bins, taps)
    filters = (waves if weights is None else waves * weights).astype(np.float32).reshape(2 * bins, 1, taps, 1)
    batch, samples = signal.shape[:2]
    y = float_convolution(build.reshape(real(signal), (batch, 1, samples, 1)), filters, stride=(1, integers(step)[0]))
    return build.reshape(y, (batch, y.shape[2], bins, 2))
