"""Operators that move values, and compute none."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import tflite

from lowp._graph import build, functions
from lowp._graph.primitives import FLOAT32, INT32, UINT8
from lowp._graph.tensor import Tensor, constant
from lowp.tflite._file import MAX_RANK, vector
from lowp.tflite._fixed_point import round_floats
from lowp.tflite._node import CODES, TfliteNode, Translator, Unsupported, coding_of, fused_activation
from lowp.tflite._tables import tabulated
from lowp.tflite._windows import image_shape


def _with_axis(x: Tensor, axis: int) -> Tensor:
    axis = build.check_axis(axis, x.ndim + 1)
    return build.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def _at(x: Tensor, axis: int, index: int) -> Tensor:
    """`x[index]` along `axis`, which goes."""
    start = build.check_axis(index, int(x.shape[axis]))
    return functions.without_axes(build.slice_axis(x, axis, start, start + 1), [axis])


def _reshape(node: TfliteNode) -> Tensor:
    shape = node.optional(1)
    if shape is not None and shape.ndim == 1 and shape.dtype == INT32:
        return build.reshape(node.input(0), node.integers(1, "shape"))
    sizes = vector(node.options("ReshapeOptions").NewShapeAsNumpy())[: MAX_RANK + 1].tolist()
    return build.reshape(node.input(0), [] if sizes == [0] else sizes)  # old converters wrote a scalar so


def _squeeze(node: TfliteNode) -> Tensor:
    x = node.input(0)
    listed = vector(node.options("SqueezeOptions").SqueezeDimsAsNumpy())[:MAX_RANK]
    axes = [build.check_axis(axis, x.ndim) for axis in listed] or [i for i, size in enumerate(x.shape) if size == 1]
    return functions.without_axes(x, axes)


def _expand_dims(node: TfliteNode) -> Tensor:
    (axis,) = node.integers(1, "axis")
    return _with_axis(node.input(0), axis)


def _recoded(node: TfliteNode, x: Tensor) -> Tensor:
    """A part of a uint8 concatenation, in the output's coding. Other types must have it already."""
    if x.dtype != UINT8 or x.coding is None or coding_of(x) == node.coding:
        return x
    ratio = coding_of(x).scale * (np.float32(1) / node.coding.scale)
    offset = np.float32(-coding_of(x).zero_point) * ratio
    return tabulated(lambda codes: node.to_codes(round_floats(codes.cast(FLOAT32) * ratio + offset, -255, 255)), x)


def _concatenation(node: TfliteNode) -> Tensor:
    options = node.options("ConcatenationOptions")
    if fused_activation(options) != "NONE":
        raise Unsupported("with a fused activation")
    return build.concatenate([_recoded(node, x) for x in node.all_inputs()], options.Axis())


def _pack(node: TfliteNode) -> Tensor:
    axis = node.options("PackOptions").Axis()
    return build.concatenate([_with_axis(x, axis) for x in node.all_inputs()], axis)


def _unpack(node: TfliteNode) -> list[Tensor]:
    x = node.input(0)
    axis = build.check_axis(node.options("UnpackOptions").Axis(), x.ndim)
    if x.shape[axis] != len(node.outputs):
        raise ValueError(f"it has {len(node.outputs)} outputs for an axis of {x.shape[axis]}")
    return [_at(x, axis, index) for index in range(len(node.outputs))]


def _cut(x: Tensor, axis: int, sizes: list[int]) -> list[Tensor]:
    length = int(x.shape[build.check_axis(axis, x.ndim)])
    rest = length - (sum(sizes) + 1)  # for a size of -1, which the sum includes
    sizes = [rest if size == -1 else size for size in sizes]
    if sum(sizes) != length or min(sizes) < 0:
        raise ValueError(f"it cannot split an axis of {length} into {sizes}")
    edges = itertools.accumulate(sizes, initial=0)
    return [build.slice_axis(x, axis, start, stop) for start, stop in itertools.pairwise(edges)]


def _split(node: TfliteNode) -> list[Tensor]:
    x = node.input(1)
    (axis,) = node.integers(0, "axis")
    parts = len(node.outputs)
    return _cut(x, axis, [int(x.shape[build.check_axis(axis, x.ndim)]) // parts] * parts)


def _split_v(node: TfliteNode) -> list[Tensor]:
    (axis,) = node.integers(2, "axis")
    return _cut(node.input(0), axis, node.integers(1, "list of sizes"))


def _slice(node: TfliteNode) -> Tensor:
    x = node.input(0)
    starts = node.integers(1, "start")
    sizes = node.integers(2, "size")
    for axis, (length, start, size) in enumerate(zip(x.shape, starts, sizes, strict=True)):
        stop = length if size == -1 else start + size
        if not 0 <= start <= stop <= length:
            raise ValueError(f"it takes {start} to {stop} from an axis of {length}")
        x = build.slice_axis(x, axis, start, stop)
    return x


def _strided_slice(node: TfliteNode) -> Tensor:
    x, options = node.input(0), node.options("StridedSliceOptions")
    entries = list(zip(node.integers(1, "start"), node.integers(2, "end"), node.integers(3, "stride"), strict=True))
    ellipsis = options.EllipsisMask()
    new = options.NewAxisMask()
    shrink = options.ShrinkAxisMask()
    axis = 0
    for position, (start, stop, step) in enumerate(entries):
        bit = 1 << position
        if ellipsis & bit:
            axis = x.ndim - sum(not new >> later & 1 for later in range(position + 1, len(entries)))
        elif new & bit:
            x, axis = _with_axis(x, axis), axis + 1
        elif shrink & bit:
            x = _at(x, build.check_axis(axis, x.ndim), 0 if options.BeginMask() & bit else start)
        else:
            first = None if options.BeginMask() & bit else start
            last = None if options.EndMask() & bit else stop + start * options.Offset()
            x, axis = build.slice_axis(x, axis, first, last, step), axis + 1
    return x


def _pairs(values: list[int]) -> list[tuple[int, int]]:
    return list(zip(values[::2], values[1::2], strict=True))


def _real_zero(node: TfliteNode) -> int:
    return node.coding.zero_point if node.dtype in CODES and node.outputs[0].coding else 0


def _pad(node: TfliteNode) -> Tensor:
    x = node.input(0)
    value: Any = _real_zero(node) if node.optional(2) is None else node.constant(2, "value").astype(x.dtype).item()
    return build.pad(x, _pairs(node.integers(1, "padding")), value)


def _mirror_pad(node: TfliteNode) -> Tensor:
    x, widths = node.input(0), _pairs(node.integers(1, "padding"))
    skip = int(node.options("MirrorPadOptions").Mode() == tflite.MirrorPadMode.REFLECT)  # the edge itself
    for axis, (length, (before, after)) in enumerate(zip(x.shape, widths, strict=True)):
        if before or after:
            if min(before, after) < 0 or max(before, after) + skip > length:
                raise ValueError(f"it cannot mirror {before} and {after} elements of an axis of {length}")
            mirror = build.slice_axis(x, axis, None, None, -1)
            head = build.slice_axis(mirror, axis, length - skip - before, length - skip)
            x = build.concatenate([head, x, build.slice_axis(mirror, axis, skip, skip + after)], axis)
    return x


def _reverse(node: TfliteNode) -> Tensor:
    x = node.input(0)
    for axis in node.integers(1, "list of axes"):
        x = build.slice_axis(x, axis, None, None, -1)
    return x


def _broadcast_shapes(node: TfliteNode) -> Tensor:
    return constant(np.broadcast_shapes(*(tuple(node.integers(i, "shape")) for i in (0, 1))), node.dtype)


def _depth_to_space(node: TfliteNode) -> Tensor:
    x, side = node.input(0), node.options("DepthToSpaceOptions").BlockSize()
    batch, height, width, _ = image_shape(x)
    blocks = build.transpose(build.reshape(x, (batch, height, width, side, side, -1)), (0, 1, 3, 2, 4, 5))
    return build.reshape(blocks, (batch, height * side, width * side, -1))


def _space_to_depth(node: TfliteNode) -> Tensor:
    x, side = node.input(0), node.options("SpaceToDepthOptions").BlockSize()
    batch, height, width, channels = image_shape(x)
    blocks = build.reshape(x, (batch, height // side, side, width // side, side, channels))
    return build.reshape(build.transpose(blocks, (0, 1, 3, 2, 4, 5)), (batch, height // side, width // side, -1))


def _block(node: TfliteNode) -> list[int]:
    """Its size along each axis between the batch and the channels: two for images, and one for sequences."""
    block = node.integers(1, "block shape")
    if len(block) != node.input(0).ndim - 2:
        raise ValueError(f"its block shape, {block}, does not fit an input of shape {node.input(0).shape}")
    return block


def _space_to_batch(node: TfliteNode) -> Tensor:
    block = _block(node)
    x = build.pad(node.input(0), [(0, 0), *_pairs(node.integers(2, "padding")), (0, 0)], _real_zero(node))
    batch, *sides, channels = x.shape
    counts = [side // size for side, size in zip(sides, block, strict=True)]
    blocks = build.reshape(x, (batch, *itertools.chain(*zip(counts, block, strict=True)), channels))
    last = blocks.ndim - 1
    order = *range(2, last, 2), 0, *range(1, last, 2), last
    return build.reshape(build.transpose(blocks, order), (-1, *counts, channels))


def _batch_to_space(node: TfliteNode) -> Tensor:
    x, block = node.input(0), _block(node)
    _, *counts, channels = x.shape
    rank = len(block)
    order = rank, *itertools.chain(*((rank + 1 + axis, axis) for axis in range(rank))), -1
    blocks = build.transpose(build.reshape(x, (*block, -1, *counts, channels)), order)
    y = build.reshape(blocks, (-1, *(count * size for count, size in zip(counts, block, strict=True)), channels))
    for axis, (before, after) in zip(range(1, 1 + rank), _pairs(node.integers(2, "list of crops")), strict=True):
        y = build.slice_axis(y, axis, before, y.shape[axis] - after)
    return y


TRANSLATORS: dict[str, Translator] = {
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "BROADCAST_ARGS": _broadcast_shapes,
    "BROADCAST_TO": lambda node: build.broadcast(node.input(0), node.integers(1, "shape")),
    "CONCATENATION": _concatenation,
    "DEPTH_TO_SPACE": _depth_to_space,
    "EXPAND_DIMS": _expand_dims,
    "FILL": lambda node: build.broadcast(node.input(1), node.integers(0, "shape")),
    "MIRROR_PAD": _mirror_pad,
    "PACK": _pack,
    "PAD": _pad,
    "PADV2": _pad,
    "RANK": lambda node: constant(node.input(0).ndim, INT32),
    "RESHAPE": _reshape,
    "REVERSE_V2": _reverse,
    "SHAPE": lambda node: constant(node.input(0).shape, node.dtype),
    "SLICE": _slice,
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "SPACE_TO_DEPTH": _space_to_depth,
    "SPLIT": _split,
    "SPLIT_V": _split_v,
    "SQUEEZE": _squeeze,
    "STRIDED_SLICE": _strided_slice,
    "TILE": lambda node: functions.tile(node.input(0), node.integers(1, "list of repeats")),
    "TRANSPOSE": lambda node: build.transpose(node.input(0), node.integers(1, "permutation")),
    "UNPACK": _unpack,
    "ZEROS_LIKE": lambda node: build.broadcast(constant(0, node.dtype), node.input(0).shape),
}
