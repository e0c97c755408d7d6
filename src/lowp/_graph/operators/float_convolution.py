"""Convolutions of float32 NHWC images by constant filters, plain and transposed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from lowp._cpu.kernels import Kernel
from lowp._cpu.ops.float_convolution import FloatFilters
from lowp._graph import build
from lowp._graph.ops import Native, Operator
from lowp._graph.primitives import FLOAT32, fma, maximum, minimum
from lowp._graph.sizes import Size, count, form
from lowp._graph.tensor import Tensor, make
from lowp._spec.checks import check_dtype
from lowp._spec.symbols import larger
from lowp._spec.window import Window, check_groups, check_window

UNBOUNDED = (-math.inf, math.inf)
_MOST_FOLDED_PRODUCTS = 2**18
# A transposed convolution's filters are spread out with zeros, to the larger of these two limits.
_MOST_SPREAD_WEIGHTS = 2**24
_MOST_SPREADING = 16  # times as many weights as the filters have


def float_convolution(
    x: Tensor,
    w: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    bounds: tuple[float, float] = UNBOUNDED,
    is_fused: bool = True,
) -> Tensor:
    """With `lowp.conv2d`'s geometry and order of axes."""
    for name, operand in (("images", x), ("weights", w)):
        check_dtype(f"a float convolution's {name}", operand.dtype, [FLOAT32])
    window, pixels = build.slide(check_window(w.shape, stride, padding, dilation), x)
    groups = check_groups(groups, len(w))
    if x.shape[3] != w.shape[3] * groups or not w.size:
        raise ValueError(f"weights of shape {w.shape} in {groups} groups do not fit images of shape {x.shape}")
    if bias is not None and bias.shape != (len(w),):
        raise ValueError(f"bias must have one value per output channel, shape ({len(w)},), not {bias.shape}")
    if w.shape[3] == 1 and 1 < groups < len(w):
        # Each channel has several filters. A copy of it for each lets vectors run across the channels.
        copies = build.broadcast(build.reshape(x, (*x.shape, 1)), (*x.shape, len(w) // groups))
        x, groups = build.reshape(copies, (*x.shape[:3], len(w))), len(w)
    addends = np.zeros(len(w), FLOAT32) if bias is None else bias.astype(FLOAT32, copy=False)
    return make(FloatConvolution(w, addends, window, groups, bounds, is_fused), [x], (*pixels, len(w)), FLOAT32)


@dataclass(frozen=True, eq=False)
class FloatConvolution(Operator):
    """Each result starts at 0, and adds its products in the C order of its filter. Padding holds zeros.

    Then it adds its bias, and is clipped to `bounds`. Unless it `is_fused`, each product is rounded before it is added.
    """

    w: np.ndarray
    bias: np.ndarray
    window: Window  # with explicit padding
    groups: int
    bounds: tuple[float, float]
    is_fused: bool
    sized = ("window",)
    title = "float convolution"  # in `explain`

    def define(self, inputs: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
        window, depth = self.window, self.w.shape[3]
        assert window.padding is not None
        padded = np.pad(inputs[0], [(0, 0), *window.padding, (0, 0)])
        first_channels = np.arange(self.groups).repeat(len(self.w) // self.groups) * depth
        sums = np.zeros(shape, FLOAT32)
        for row, column, channel in itertools.product(*map(range, self.w.shape[1:])):
            top, left = row * window.dilation[0], column * window.dilation[1]
            pixels = padded[:, top :: window.stride[0], left :: window.stride[1]][:, : shape[1], : shape[2]]
            x, w = pixels[..., first_channels + channel], self.w[:, row, column, channel]
            sums = fma(x, w, sums) if self.is_fused else x * w + sums
        low, high = np.array(self.bounds, FLOAT32)
        return minimum(high, maximum(low, sums + self.bias))

    def prepare(self, kernel: Kernel, tensor: Tensor) -> Native:
        filters = FloatFilters(kernel.isa, self.w, self.groups, self.bias, self.bounds, self.is_fused)
        key = filters.form, form(self.sizes)
        return Native(self.title, partial(filters.lower, self.window), key, filters.constants)

    def contiguous_axis(self, number: int) -> int:
        return -1

    def is_quick_to_define(self, tensor: Tensor) -> bool:
        return count(tensor.shape) * self.w[0].size <= _MOST_FOLDED_PRODUCTS


def _by_phase(w: np.ndarray, axis: int, stride: int, dilation: int) -> np.ndarray:
    """`axis` becomes two: the taps of a plain convolution, and which of every `stride` results they give."""
    places = np.arange(w.shape[axis]) * (dilation if stride > 1 else 1)
    taps = int(places[-1]) // stride + 1
    if w.size // w.shape[axis] * taps * stride > max(_MOST_SPREAD_WEIGHTS, _MOST_SPREADING * w.size):
        raise ValueError(f"a stride of {stride} and a dilation of {dilation} are too large for {w.shape[axis]} taps")
    spread = np.zeros((*w.shape[:axis], taps, stride, *w.shape[axis + 1 :]), w.dtype)
    by_tap = np.moveaxis(spread, (axis, axis + 1), (0, 1))
    by_tap[taps - 1 - places // stride, places % stride] = np.moveaxis(w, axis, 0)
    return spread


def transposed_float_convolution(
    x: Tensor,
    w: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    size: Sequence[Size],
    before: Sequence[Size],
    stride: Any = 1,
    dilation: Any = 1,
    groups: int = 1,
    bounds: tuple[float, float] = UNBOUNDED,
) -> Tensor:
    """Input pixel `i` and tap `k` add to result pixel `i * stride + k * dilation - before`, of `size` (height, width).

    It is one plain convolution, with an output channel for each of the filters' and each phase of the stride.
    """
    if x.ndim != 4 or any(length < 1 for length in size):
        raise ValueError(f"a transposed convolution needs NHWC images and a size over 0, not {x.shape} and {size}")
    window, groups = check_window(w.shape, stride, 0, dilation), check_groups(groups, len(w))
    down, across = window.stride
    n = len(w) // groups
    spread = _by_phase(_by_phase(w, 2, across, window.dilation[1]), 1, down, window.dilation[0])
    taps = spread.shape[1], spread.shape[3]
    filters = spread.reshape(groups, n, *spread.shape[1:]).transpose(0, 3, 5, 1, 2, 4, 6).reshape(-1, *taps, w.shape[3])
    if bias is not None and bias.shape == (len(w),):
        bias = np.broadcast_to(bias.reshape(groups, 1, n), (groups, down * across, n)).ravel()
    spacing = [window.dilation[axis] if window.stride[axis] == 1 else 1 for axis in (0, 1)]
    needed = [-(-(before[axis] + size[axis]) // window.stride[axis]) for axis in (0, 1)]
    padding = tuple(((taps[i] - 1) * spacing[i], larger(needed[i] - x.shape[1 + i], 0)) for i in (0, 1))
    y = float_convolution(x, filters, bias, padding=padding, dilation=spacing, groups=groups, bounds=bounds)
    batch, height, width, _ = y.shape
    phases = build.transpose(build.reshape(y, (batch, height, width, groups, down, across, n)), (0, 1, 4, 2, 5, 3, 6))
    y = build.reshape(phases, (batch, height * down, width * across, len(w)))
    for axis in (0, 1):
        y = build.slice_axis(y, 1 + axis, before[axis], before[axis] + size[axis])
    return y
