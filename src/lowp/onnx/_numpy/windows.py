"""Sliding windows that the evaluator gets wrong, or runs slowly. Each makes one NumPy pass per tap."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from lowp.onnx._node import Node
from lowp.onnx._numpy.evaluator import Operator
from lowp.onnx._windows import WindowAxis, kept_parts, window_axes, with_ceil_mode


def _taps(axes: Sequence[WindowAxis], counts: Sequence[int]) -> Iterator[list[slice]]:
    """For each tap in C order, the pixels of the padded image that it meets in `counts` windows."""
    for tap in itertools.product(*(range(axis.taps) for axis in axes)):
        starts = [index * axis.dilation for index, axis in zip(tap, axes, strict=True)]
        steps = [axis.stride for axis in axes]
        yield [slice(start, start + n * step, step) for start, n, step in zip(starts, counts, steps, strict=True)]


def _counts(axes: Sequence[WindowAxis], padded_sizes: Sequence[int]) -> list[int]:
    if any(size < axis.span for axis, size in zip(axes, padded_sizes, strict=True)):
        spans = tuple(axis.span for axis in axes)
        raise ValueError(f"a window of {spans} does not fit padded sizes of {padded_sizes}; feed a larger input")
    return [(size - axis.span) // axis.stride + 1 for axis, size in zip(axes, padded_sizes, strict=True)]


def conv(node: Node) -> Operator:
    groups = node.attribute("group", 1)

    def run(x: np.ndarray, w: np.ndarray, bias: np.ndarray | None = None) -> list[np.ndarray]:
        axes = window_axes(node, x.shape[2:], w.shape[2:])
        if x.shape[1] != groups * w.shape[1] or len(w) % groups:
            raise ValueError(f"weights of shape {w.shape} in {groups} groups do not fit an input of shape {x.shape}")
        padded = np.pad(x, [(0, 0), (0, 0), *((axis.before, axis.after) for axis in axes)])
        counts, depth = _counts(axes, padded.shape[2:]), math.prod(w.shape[1:])
        patches = np.stack([padded[:, :, *region] for region in _taps(axes, counts)], axis=2)
        sums = w.reshape(groups, len(w) // groups, depth) @ patches.reshape(len(x), groups, depth, math.prod(counts))
        y = sums.reshape(len(x), len(w), *counts).astype(x.dtype, copy=False)
        return [y if bias is None else y + bias.reshape(-1, *[1] * len(axes))]

    return run


def max_pool(node: Node) -> Operator:
    """MaxPool, with the indices of the maxima too. They count through the whole input."""

    def run(x: np.ndarray) -> list[np.ndarray]:
        sizes = x.shape[2:]
        given = window_axes(node, sizes, node.attribute("kernel_shape"))
        axes = [with_ceil_mode(node, axis, size) for axis, size in zip(given, sizes, strict=True)]
        pixels = np.arange(math.prod(sizes)).reshape(sizes, order="F" if node.attribute("storage_order") else "C")
        images = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(sizes))
        widths = [(0, 0), (0, 0), *((axis.before, axis.after) for axis in axes)]
        values = np.pad(x, widths)
        places = np.pad(images * pixels.size + pixels, widths, constant_values=-1)
        counts = _counts(axes, values.shape[2:])
        best = np.zeros((*x.shape[:2], *counts), x.dtype)
        at = np.full((*x.shape[:2], *counts), -1, np.int64)
        for region in _taps(axes, counts):
            value, place = values[:, :, *region], places[:, :, *region]
            is_better = (place >= 0) & ((at < 0) | (value > best))
            best, at = np.where(is_better, value, best), np.where(is_better, place, at)
        return [best, at]

    return run


def conv_transpose(node: Node) -> Operator:
    groups = node.attribute("group", 1)

    def run(x: np.ndarray, w: np.ndarray, bias: np.ndarray | None = None) -> list[np.ndarray]:
        batch, channels, *sizes = x.shape
        per_group = w.shape[1]
        axes = window_axes(node, sizes, w.shape[2:])
        kept = kept_parts(node, axes, sizes)
        reaches = [size * axis.stride + axis.span for axis, size in zip(axes, sizes, strict=True)]
        room = [max(reach, part.stop) for reach, part in zip(reaches, kept, strict=True)]
        y = np.zeros((batch, groups * per_group, *room), x.dtype)
        columns = x.reshape(batch, groups, channels // groups, math.prod(sizes))
        rows = w.reshape(groups, channels // groups, per_group, math.prod(w.shape[2:])).transpose(3, 0, 2, 1)
        for tap, region in enumerate(_taps(axes, sizes)):
            y[:, :, *region] += (rows[tap] @ columns).reshape(*y.shape[:2], *sizes)
        y = y[:, :, *kept]
        return [y if bias is None else y + bias.reshape(-1, *[1] * len(sizes))]

    return run
