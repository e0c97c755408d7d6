"""Operators that only move elements. Where they can, they move codes and sizes, and build nothing from them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from lowp._graph import build, functions, ops
from lowp._graph.operators.count import consecutive
from lowp._graph.primitives import INT32
from lowp._graph.sizes import Shape, Size, broadcast_shapes, count
from lowp._graph.tensor import Tensor, clip, constant, select
from lowp.onnx._node import Node
from lowp.onnx._translate.codes import Dequantized, along_axis, has_one_scale
from lowp.onnx._translate.table import always, translates
from lowp.onnx._translate.values import (
    MOST_NUMBERS,
    Deferred,
    Encoding,
    NoGraphForm,
    SizeArray,
    Value,
    are_sizes,
    entries,
    from_sizes,
    integers,
    known,
    sizes,
    tensor,
)


def rearranged(x: Value, move: Callable[[Tensor], Tensor], follow: Callable[[int], int | None] | None = None) -> Value:
    """`move` applied to `x`. `follow` says where an axis goes if it stays whole, so that its scales can go with it."""
    if isinstance(x, SizeArray):
        places = move(constant(np.arange(x.entries.size).reshape(x.entries.shape))).value
        if places is not None and places.size <= MOST_NUMBERS:
            return from_sizes(x.entries.ravel()[places], x.dtype)
    if not isinstance(x, Dequantized):
        return move(tensor(x))
    codes = move(x.codes)
    scale, zero_point, axis = x.encoding
    if axis is None:
        return replace(x, codes=codes)
    if follow and (new_axis := follow(axis)) is not None:
        return replace(x, codes=codes, encoding=along_axis(known(scale), known(zero_point), new_axis, codes.ndim))
    scales, zero_points = (move(build.broadcast(term, x.shape)) for term in (scale, zero_point))
    return Dequantized(codes, Encoding(scales, zero_points)).tensor


def transpose_once(x: Tensor, axes: Sequence[int]) -> Tensor:
    """It joins with a transpose just before it."""
    if isinstance(x.op, ops.Transpose) and len(axes) == x.ndim:
        return build.transpose(x.inputs[0], [x.op.axes[axis] for axis in axes])
    return build.transpose(x, axes)


def channels_last(x: Tensor) -> Tensor:
    return transpose_once(x, (0, *range(2, x.ndim), 1))


def channels_first(x: Tensor) -> Tensor:
    return transpose_once(x, (0, x.ndim - 1, *range(1, x.ndim - 1)))


def as_images(x: Tensor) -> Tensor:
    """NCHW as NHWC, and NCW as an image one pixel high."""
    last = channels_last(x)
    return build.reshape(last, (last.shape[0], 1, *last.shape[1:])) if x.ndim == 3 else last


def transposed(x: Value, axes: Sequence[int]) -> Value:
    order = [build.check_axis(axis, x.ndim) for axis in axes]
    return x if order == list(range(x.ndim)) else rearranged(x, partial(transpose_once, axes=order), order.index)


def reshaped(x: Value, shape: Sequence[Size]) -> Value:
    def follow(axis: int) -> int | None:
        new = build.reshape(build.broadcast(constant(False), x.shape), shape).shape
        outer = count(x.shape[:axis])
        return next((i for i, size in enumerate(new) if size == x.shape[axis] and count(new[:i]) == outer), None)

    return rearranged(x, partial(build.reshape, shape=shape), follow)


def _sliced(x: Value, axis: int, start: Size | None, stop: Size | None, step: int = 1) -> Value:
    axis = build.check_axis(axis, x.ndim)
    move = partial(build.slice_axis, axis=axis, start=start, stop=stop, step=step)
    return rearranged(x, move, lambda kept: None if kept == axis else kept)


def listed(node: Node, name: str, given: Value | None) -> Any:
    """Integers that are an attribute in old opsets and an input in new ones."""
    return node.attribute(name) if given is None else integers(given)


@translates("Identity", keeps_codes=always)
def identity(_: Node, x: Value) -> Value:
    return x


def _is_inference(_node: Node, _x: Value, _ratio: Any = None, training: Value | None = None, *_: Any) -> bool:
    return training is None or (isinstance(training, np.ndarray) and not training.any())


@translates("Dropout", keeps_codes=_is_inference)
def dropout(node: Node, x: Value, ratio: Any = None, training: Value | None = None) -> Value | tuple[Value, Value]:
    if not _is_inference(node, x, ratio, None if training is None else known(training)):
        raise NoGraphForm
    if node.opset < 12 or not any(node.outputs[1:]):  # earlier opsets do not say what the mask is in an inference
        return x
    return x, build.broadcast(constant(True), x.shape)


@translates("Transpose", keeps_codes=always)
def transpose(node: Node, x: Value) -> Value:
    return transposed(x, node.attribute("perm") or range(x.ndim)[::-1])


@translates("Reshape", keeps_codes=always)
def reshape(node: Node, x: Value, shape: Value | None = None) -> Value:
    wanted = node.attribute("shape") if shape is None else sizes(shape)
    if not node.attribute("allowzero"):
        wanted = [x.shape[axis] if axis < x.ndim and size == 0 else size for axis, size in enumerate(wanted)]
    return reshaped(x, wanted)


@translates("Flatten", keeps_codes=always)
def flatten(node: Node, x: Value) -> Value:
    axis = node.attribute("axis", 1)
    return reshaped(x, (count(x.shape[:axis]), count(x.shape[axis:])))


@translates("Squeeze", keeps_codes=always)
def squeeze(node: Node, x: Value, axes: Value | None = None) -> Value:
    chosen = listed(node, "axes", axes) or [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = {build.check_axis(axis, x.ndim) for axis in chosen}
    return reshaped(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@translates("Unsqueeze", keeps_codes=always)
def unsqueeze(node: Node, x: Value, axes: Value | None = None) -> Value:
    chosen, shape = listed(node, "axes", axes), list(x.shape)
    for axis in sorted(build.check_axis(axis, x.ndim + len(chosen)) for axis in chosen):
        shape.insert(axis, 1)
    return reshaped(x, shape)


@translates("Expand", keeps_codes=always)
def expand(_: Node, x: Value, shape: Value) -> Value:
    return rearranged(x, partial(build.broadcast, shape=broadcast_shapes(tuple(sizes(shape)), x.shape)))


@translates("Tile", keeps_codes=always)
def tile(_: Node, x: Value, repeats: Value) -> Value:
    return rearranged(x, partial(functions.tile, repeats=sizes(repeats)))


@translates("Slice", keeps_codes=always)
def slice_(node: Node, x: Value, starts: Any = None, ends: Any = None, axes: Any = None, steps: Any = None) -> Value:
    firsts, lasts = (node.attribute("starts"), node.attribute("ends")) if starts is None else map(sizes, (starts, ends))
    chosen = listed(node, "axes", axes) or range(len(firsts))
    strides = listed(node, "steps", steps) or [1] * len(firsts)
    for axis, start, stop, step in zip(chosen, firsts, lasts, strides, strict=True):
        # Going backwards from before the start, ONNX still gives the first element, and Python does not.
        x = _sliced(x, axis, 0 if step < 0 and start < -x.shape[axis] else start, stop, step)
    return x


@translates("Split", keeps_codes=always)
def split(node: Node, x: Value, lengths: Value | None = None) -> tuple[Value, ...]:
    axis, parts = node.attribute("axis", 0), len(node.outputs)
    size = x.shape[build.check_axis(axis, x.ndim)]
    widths = node.attribute("split") if lengths is None else sizes(lengths)
    if not widths:
        widths = [-(-size // parts)] * parts
    elif sum(widths) != size or len(widths) != parts:
        raise ValueError(f"split must be {parts} sizes that add up to {size}, not {widths}")
    return tuple(_sliced(x, axis, *ends) for ends in itertools.pairwise([0, *itertools.accumulate(widths)]))


@translates("Gather", keeps_codes=always)
def gather(node: Node, x: Value, indices: Value) -> Value:
    axis = build.check_axis(node.attribute("axis", 0), x.ndim)
    size, places = x.shape[axis], tensor(indices)
    if places.value is not None and places.value.size == 1 and -size <= (index := places.value.item()) < size:
        row = _sliced(x, axis, index, index + 1 or None)
        return reshaped(row, (*x.shape[:axis], *places.shape, *x.shape[axis + 1 :]))
    return gathered(x, from_the_start(places, size), axis)


def from_the_start(places: Tensor, size: Size) -> Tensor:
    """ONNX counts a negative index from the end. One that is out of range stays as it is, for the error."""
    from_end = places + functions.size_as_tensor(size, places.dtype)
    return select((places < 0) & (from_end >= 0), from_end, places)


def gathered(x: Value, places: Tensor, axis: int = 0) -> Value:
    """Of a quantized table, only the chosen rows are dequantized."""
    move = partial(build.gather, indices=places, axis=axis)
    if isinstance(x, Dequantized) and x.encoding.axis == axis:
        scales, zero_points = (build.gather(term, places) for term in x.encoding[:2])
        return Dequantized(move(x.codes), Encoding(scales, zero_points)).tensor
    return rearranged(x, move, lambda kept: kept if kept < axis else kept + places.ndim - 1)


@dataclass(eq=False)
class JoinedCodes(Deferred):
    """Codes with different scales, side by side. Quantizing each part by itself needs no float copy of the whole."""

    parts: Sequence[Dequantized]
    axis: int

    @property
    def shape(self) -> Shape:
        return build.concatenate([part.codes.cast(INT32) for part in self.parts], self.axis).shape

    def build(self) -> Tensor:
        return build.concatenate([part.tensor for part in self.parts], self.axis)

    def quantized(self, output: Encoding) -> Tensor:
        return build.concatenate([part.quantized(output) for part in self.parts], self.axis)


def _have_one_encoding(_: Node, *parts: Any) -> bool:
    return all(has_one_scale(part) and part.encoding.is_same(parts[0].encoding) for part in parts)


@translates("Concat", keeps_codes=_have_one_encoding)
def concat(node: Node, *parts: Any) -> Value:
    axis, first = node.attribute("axis", 1), parts[0]
    if are_sizes(*parts):
        return from_sizes(np.concatenate([entries(part) for part in parts], axis), first.dtype)
    if _have_one_encoding(node, *parts):
        return Dequantized(build.concatenate([part.codes for part in parts], axis), first.encoding)
    if all(map(has_one_scale, parts)):
        return JoinedCodes(parts, axis)
    return build.concatenate([tensor(part) for part in parts], axis)


def _filler(node: Node, value: Value | None) -> Any:
    return node.attribute("value", 0) if value is None or 0 in value.shape else known(value).item()


def _is_zero_point(x: Value, filler: Any) -> bool:
    """Whether `filler` is what a constant zero point of the codes behind `x` stands for."""
    if not isinstance(x, Dequantized) or x.encoding.axis is not None:
        return False
    return filler == 0 and x.encoding.zero_point.value is not None


def _pads_codes(node: Node, x: Value, _pads: Any = None, value: Value | None = None, *_: Any) -> bool:
    if node.attribute("mode", "constant") != "constant":
        return True
    is_constant = value is None or (isinstance(value, np.ndarray) and value.size <= 1)
    return is_constant and _is_zero_point(x, _filler(node, value))


@translates("Pad", keeps_codes=_pads_codes)
def pad(node: Node, x: Value, pads: Any = None, value: Value | None = None, axes: Any = None) -> Value:
    amounts = node.attribute("pads") if pads is None else sizes(pads)
    mode = node.attribute("mode", "constant")
    chosen = range(x.ndim) if axes is None else integers(axes)
    signed = [(0, 0)] * x.ndim
    for axis, before, after in zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True):
        signed[axis] = before, after
    widths = [(max(before, 0), max(after, 0)) for before, after in signed]
    if mode == "constant":
        return _cropped(_filled(x, widths, _filler(node, value)), signed)
    x = _cropped(x, signed)
    for axis, width in enumerate(widths):
        if any(width):
            x = rearranged(x, partial(build.gather, indices=_padded_places(x.shape[axis], width, mode), axis=axis))
    return x


def _padded_places(size: Size, width: tuple[Size, Size], mode: Any) -> Tensor:
    """Which element each of a padded axis is."""
    if mode not in ("edge", "reflect") or not all(side < size for side in width):
        return constant(np.pad(np.arange(int(size)), tuple(map(int, width)), mode), INT32)
    places = consecutive(-width[0], width[0] + size + width[1]).cast(INT32)
    last = functions.size_as_tensor(size - 1, INT32)
    return clip(places, 0, last) if mode == "edge" else last - abs(last - abs(places))


def _filled(x: Any, widths: Sequence[tuple[int, int]], filler: Any) -> Value:
    if _is_zero_point(x, filler):
        return replace(x, codes=build.pad(x.codes, widths, x.encoding.zero_point.value))
    return build.pad(tensor(x), widths, filler)


def _cropped(x: Value, pads: Sequence[tuple[int, int]]) -> Value:
    """Negative pads take elements away."""
    for axis, (before, after) in enumerate(pads):
        if before < 0 or after < 0:
            x = _sliced(x, axis, max(-before, 0), after if after < 0 else None)
    return x


def _is_depth_first(node: Node, *_: Value) -> bool:
    return node.attribute("mode", "DCR") == "DCR"


@translates("DepthToSpace", keeps_codes=always)
def depth_to_space(node: Node, x: Value) -> Value:
    batch, depth, height, width = x.shape
    block = node.attribute("blocksize")
    channels = depth // block**2
    if _is_depth_first(node):
        tiles = transposed(reshaped(x, (batch, block, block, channels, height, width)), (0, 3, 4, 1, 5, 2))
    else:
        tiles = transposed(reshaped(x, (batch, channels, block, block, height, width)), (0, 1, 4, 2, 5, 3))
    return reshaped(tiles, (batch, channels, height * block, width * block))


@translates("SpaceToDepth", keeps_codes=_is_depth_first)
def space_to_depth(node: Node, x: Value) -> Value:
    if not _is_depth_first(node):
        raise NoGraphForm
    batch, channels, height, width = x.shape
    block = node.attribute("blocksize")
    rows, columns = height // block, width // block
    tiles = transposed(reshaped(x, (batch, channels, rows, block, columns, block)), (0, 3, 5, 1, 2, 4))
    return reshaped(tiles, (batch, channels * block**2, rows, columns))
