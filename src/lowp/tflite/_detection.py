"""TFLite_Detection_PostProcess, the end of SSD and EfficientDet: boxes from anchors, then non-maximum suppression.

The count of detections is bounded, so suppression is unrolled. Each turn takes the best box that is left, and strikes
out those of its group that overlap it. The regular form has a group for each class, and the fast form has one in all.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from flatbuffers import flexbuffers

from lowp._graph import build, functions
from lowp._graph.primitives import FLOAT32, INT8, INT32, UINT8
from lowp._graph.tensor import Tensor, apply, constant, fma, maximum, minimum, select
from lowp.tflite._file import vector
from lowp.tflite._indexing import MAX_CHOICES, first_true, largest, positions
from lowp.tflite._node import TfliteNode, Translator, Unsupported

_INPUTS = UINT8, INT8, FLOAT32
_STRUCK_OUT = -np.inf


class _Options(NamedTuple):
    """The operator's options, under the names that the file gives them."""

    max_detections: int = 0
    max_classes_per_detection: int = 0
    detections_per_class: int = 100
    num_classes: int = 0
    use_regular_nms: bool = False
    nms_score_threshold: float = 0.0
    nms_iou_threshold: float = 0.0
    y_scale: float = 0.0
    x_scale: float = 0.0
    h_scale: float = 0.0
    w_scale: float = 0.0


class _Choices(NamedTuple):
    """Each is a column, with a row for each turn. A turn that finds nothing has the score `_STRUCK_OUT`."""

    scores: Tensor
    groups: Tensor
    anchors: Tensor


def _options(node: TfliteNode) -> _Options:
    stored = flexbuffers.GetRoot(vector(node.operator.table.CustomOptionsAsNumpy()).tobytes()).AsMap
    names, defaults = {key.AsKey for key in stored.Keys}, _Options._field_defaults
    options = _Options(**{name: type(defaults[name])(stored[name].AsFloat) for name in names & defaults.keys()})
    counts = (
        options.max_detections,
        options.max_classes_per_detection,
        options.detections_per_class,
        options.num_classes,
    )
    if min(counts) < 1 or not 0 < options.nms_iou_threshold <= 1:
        raise ValueError(f"its counts must be above 0, and its overlap from 0 to 1, but it has {options}")
    if max(options.max_detections, options.max_classes_per_detection) > MAX_CHOICES:
        raise Unsupported(f"for over {MAX_CHOICES} detections")
    return options


def _real(x: Tensor) -> Tensor:
    return x if x.dtype == FLOAT32 else functions.dequantize(x)


def _before_dequantizing(x: Tensor) -> Tensor:
    """Codes are in the same order as their reals, and most scores are only compared."""
    label = x.label
    if x.value is None and [source.kind for source in label] == ["DEQUANTIZE"]:
        codes = x
        while codes.label == label:
            codes = codes.inputs[0]
        return codes if codes.coding and codes.coding.axis is None else x
    return x


def _rows(x: Tensor, count: int) -> list[Tensor]:
    return [build.slice_axis(x, 0, row, row + 1) for row in range(count)]


def _corners(encodings: Tensor, anchors: Tensor, options: _Options) -> Tensor:
    """Four rows: each box's top, left, bottom and right."""
    y, x, height, width = map(_real, _rows(build.transpose(encodings, (1, 0)), 4))
    by_anchor = build.transpose(_real(anchors), (1, 0))
    if by_anchor.value is not None:
        by_anchor = constant(np.ascontiguousarray(by_anchor.value))
    anchor_y, anchor_x, anchor_height, anchor_width = _rows(by_anchor, 4)
    y = fma(y / options.y_scale, anchor_height, anchor_y)
    x = fma(x / options.x_scale, anchor_width, anchor_x)
    half_height = functions.exp(height / options.h_scale) * (anchor_height * 0.5)
    half_width = functions.exp(width / options.w_scale) * (anchor_width * 0.5)
    return build.concatenate([y - half_height, x - half_width, y + half_height, x + half_width], 0)


def _overlaps(one: Tensor, others: Tensor) -> Tensor:
    """Intersection over union. With a box of no area it is 0 or NaN, and neither passes a threshold."""
    top, left, bottom, right = _rows(one, 4)
    tops, lefts, bottoms, rights = _rows(others, 4)
    height = maximum(minimum(bottoms, bottom) - maximum(tops, top), 0)
    width = maximum(minimum(rights, right) - maximum(lefts, left), 0)
    shared = height * width
    return shared / ((bottoms - tops) * (rights - lefts) + (bottom - top) * (right - left) - shared)


def _suppress(scores: Tensor, corners: Tensor, options: _Options, most_per_group: int) -> _Choices:
    """`scores` has a row for each group, and a column for each anchor."""
    groups, anchors = map(int, scores.shape)
    group_numbers, taken = build.reshape(positions(groups), (groups, 1)), constant(0, INT32)
    remaining = select(scores >= options.nms_score_threshold, scores, _STRUCK_OUT)
    turns = []
    for _ in range(options.max_detections):
        bests = build.reduce("max", remaining, [1])
        if most_per_group < options.max_detections:
            bests = select(taken < most_per_group, bests, _STRUCK_OUT)
        if groups == 1:
            best = bests
            group = group_numbers
            row = remaining
        else:
            best = build.reduce("max", bests, [0])
            group = first_true(apply("equal", bests, best), 0)
            row = build.gather(remaining, build.reshape(group, [1]))
        anchor = first_true(apply("equal", row, best), 1)
        turns.append((best, group, anchor))
        chosen = build.gather(corners, build.reshape(anchor, [1]), 1)
        is_near = (_overlaps(chosen, corners) > options.nms_iou_threshold) | apply("equal", positions(anchors), anchor)
        is_own = apply("equal", group_numbers, group)
        remaining = select(is_near & is_own, _STRUCK_OUT, remaining)
        taken = taken + is_own.cast(INT32)
    return _Choices(*(build.concatenate(column, 0) for column in zip(*turns, strict=True)))


def _post_process(node: TfliteNode) -> list[Tensor]:
    options = _options(node)
    encodings = node.input(0, _INPUTS)
    scores = _before_dequantizing(node.input(1))
    anchors = node.input(2, _INPUTS)
    count = int(anchors.shape[0])
    classes = options.num_classes
    slots = options.max_classes_per_detection
    fits = anchors.shape == (count, 4) and encodings.shape[:-1] == (1, count) and encodings.shape[-1] >= 4
    if not fits or scores.shape not in [(1, count, classes), (1, count, classes + 1)]:
        raise ValueError(
            f"its boxes {encodings.shape} and scores {scores.shape} must be of one image's {count} anchors"
        )
    corners = _corners(build.reshape(encodings, (count, -1)), anchors, options)
    scores = build.slice_axis(build.reshape(scores, (count, -1)), 1, -classes, None)  # without the background
    if options.use_regular_nms:
        chosen = _suppress(_real(build.transpose(scores, (1, 0))), corners, options, options.detections_per_class)
        values, labels = chosen.scores, chosen.groups
    else:
        by_anchor = _real(build.reshape(build.reduce("max", scores, [1]), (1, count)))
        chosen = _suppress(by_anchor, corners, options, options.max_detections)
        values, labels = largest(_real(build.gather(scores, build.reshape(chosen.anchors, [-1]))), min(slots, classes))
    is_found = chosen.scores > _STRUCK_OUT
    boxes = build.broadcast(build.gather(build.transpose(corners, (1, 0)), chosen.anchors), (*values.shape, 4))

    def in_slots(x: Tensor) -> Tensor:
        """The fast form keeps `slots` places for each detection. The regular form leaves its spare ones last."""
        x = select(build.reshape(is_found, (-1, *[1] * (x.ndim - 1))), x, 0)
        if options.use_regular_nms:
            x = build.reshape(x, (1, -1, *x.shape[2:]))
        spare = options.max_detections * slots // int(x.shape[0]) - int(x.shape[1])
        return build.reshape(build.pad(x, [(0, 0), (0, spare), (0, 0)][: x.ndim], 0), (1, -1, *x.shape[2:]))

    total = build.reshape(build.reduce("sum", is_found.cast(FLOAT32), [0]), [1])
    return [in_slots(boxes), in_slots(labels.cast(FLOAT32)), in_slots(values), total]


TRANSLATORS: dict[str, Translator] = {"custom operator 'TFLite_Detection_PostProcess'": _post_process}
