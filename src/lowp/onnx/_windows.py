"""Sliding windows: the geometry that convolution and pooling share, and pooling itself."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lowp._spec.checks import check_choice
from lowp.onnx._node import Node, Operator


class Axis(NamedTuple):
    """How a window slides along one spatial axis."""

    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1


class Window:
    """A node's strides, dilations and padding."""

    def __init__(self, node: Node) -> None:
        self._strides, self._dilations, self._pads = (node.attribute(name) for name in ("strides", "dilations", "pads"))
        self._auto_pad = node.attribute("auto_pad") or "NOTSET"
        check_choice("auto_pad", self._auto_pad, ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))

    def axes(self, sizes: Sequence[int], kernel: Sequence[int]) -> tuple[Axis, ...]:
        rank = len(kernel)
        strides, dilations = self._strides or [1] * rank, self._dilations or [1] * rank
        pads = self._pads if self._pads and self._auto_pad == "NOTSET" else [0] * 2 * rank
        if (len(sizes), len(strides), len(dilations), len(pads)) != (rank, rank, rank, 2 * rank):
            raise ValueError(
                f"a kernel of shape {tuple(kernel)} needs {rank} spatial sizes, strides and dilations, and "
                f"{2 * rank} pads, not {tuple(sizes)}, {strides}, {dilations} and {pads}"
            )
        axes = map(Axis, kernel, strides, dilations, pads[:rank], pads[rank:])
        return tuple(map(self._pad_same, axes, sizes) if self._auto_pad.startswith("SAME") else axes)

    def _pad_same(self, axis: Axis, size: int) -> Axis:
        total = max((size - 1) // axis.stride * axis.stride + axis.span - size, 0)
        before = total // 2 if self._auto_pad == "SAME_UPPER" else total - total // 2
        return axis._replace(before=before, after=total - before)


class _Pool:
    """Reduces windows with one NumPy pass per tap. The evaluator's pools loop over pixels in Python."""

    def __init__(self, node: Node) -> None:
        self._window = Window(node)
        self._kernel = node.attribute("kernel_shape")
        self._ceil_mode = node.attribute("ceil_mode", 0)

    def reduce(self, combine: np.ufunc, x: np.ndarray, neutral: Any, padding: Any) -> np.ndarray:
        """`padding` fills the node's pads, and `neutral` whatever a window in ceil mode reaches beyond them."""
        sizes = x.shape[2:]
        axes = self._window.axes(sizes, self._kernel)
        counts = list(map(self._count, axes, sizes))
        padded_sizes = [axis.before + size + axis.after for axis, size in zip(axes, sizes, strict=True)]
        reaches = [(count - 1) * axis.stride + axis.span for axis, count in zip(axes, counts, strict=True)]
        # `full_like` keeps the channels-last memory order in which lowp's convolutions leave a tensor.
        padded = np.full_like(x, neutral, shape=(*x.shape[:2], *map(max, padded_sizes, reaches)))
        _region(padded, map(slice, padded_sizes)).fill(padding)
        inside = [slice(axis.before, axis.before + size) for axis, size in zip(axes, sizes, strict=True)]
        np.copyto(_region(padded, inside), x)
        result = np.full_like(x, neutral, shape=(*x.shape[:2], *counts))
        for tap in itertools.product(*map(_tap_slices, axes, counts)):
            combine(result, _region(padded, tap), out=result)
        return result

    def _count(self, axis: Axis, size: int) -> int:
        slack = axis.before + size + axis.after - axis.span
        count = (slack + (axis.stride - 1 if self._ceil_mode else 0)) // axis.stride + 1
        if count < 0:
            raise ValueError(f"kernel_shape {self._kernel} does not fit a size of {size}; feed a larger input")
        starts_past_the_input = (count - 1) * axis.stride >= axis.before + size
        return count - 1 if self._ceil_mode and starts_past_the_input else count


def _region(x: np.ndarray, spatial: Iterable[slice]) -> np.ndarray:
    return x[:, :, *spatial]


def _tap_slices(axis: Axis, count: int) -> list[slice]:
    return [slice(start, start + count * axis.stride, axis.stride) for start in range(0, axis.span, axis.dilation)]


def max_pool(node: Node) -> Operator:
    pool = _Pool(node)

    def run(x: np.ndarray) -> np.ndarray:
        lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
        return pool.reduce(np.maximum, x, lowest, lowest)

    return run


def average_pool(node: Node) -> Operator:
    pool = _Pool(node)
    weight_of_padding = node.attribute("count_include_pad", 0)

    def run(x: np.ndarray) -> np.ndarray:
        wide = np.promote_types(x.dtype, np.float32)
        counts = pool.reduce(np.add, np.ones((1, 1, *x.shape[2:]), wide), 0, weight_of_padding)
        return (pool.reduce(np.add, x.astype(wide, copy=False), 0, 0) / counts).astype(x.dtype, copy=False)

    return run
