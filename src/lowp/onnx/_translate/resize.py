"""Nearest and linear Resize, and Upsample, one axis at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lowp._graph import build, functions
from lowp._graph.primitives import FLOAT32
from lowp._graph.sizes import count
from lowp.onnx._node import Node
from lowp.onnx._translate.movement import rearranged
from lowp.onnx._translate.table import translates
from lowp.onnx._translate.values import NoGraphForm, Value, known, sizes, tensor

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "ceil": np.ceil,
    "floor": np.floor,
    "round_prefer_ceil": lambda x: np.floor(x + np.float64(0.5)),
    "round_prefer_floor": lambda x: np.ceil(x - np.float64(0.5)),
}


class _Stretch(NamedTuple):
    axis: int
    old: int
    new: int
    scale: np.float32

    def positions(self, coordinates: str) -> np.ndarray:
        """Where each result lies in the input. onnxruntime computes this in float32, which decides ties."""
        places = np.arange(self.new, dtype=FLOAT32)
        if coordinates in ("align_corners", "pytorch_half_pixel") and self.new == 1:
            return places
        match coordinates:
            case "asymmetric":
                return places / self.scale
            case "align_corners":
                return places * (self.old - 1) / (self.new - 1)
            case "half_pixel" | "pytorch_half_pixel":
                return (places + 0.5) / self.scale - 0.5
            case "tf_half_pixel_for_nn":
                return (places + 0.5) / self.scale
        raise NoGraphForm


def _stretches(node: Node, x: Value, scales: Value | None, targets: Value | None) -> Iterator[_Stretch]:
    """The axes that change."""
    axes = [build.check_axis(axis, x.ndim) for axis in node.attribute("axes") or range(x.ndim)]
    if targets is not None and count(targets.shape) != 0:
        for axis, size in zip(axes, sizes(targets), strict=True):
            if size != x.shape[axis]:
                old, new = int(x.shape[axis]), int(size)
                yield _Stretch(axis, old, new, np.float32(new) / np.float32(old))
        return
    factors = np.array(node.attribute("scales", []), FLOAT32) if scales is None else known(scales)
    if factors.shape != (len(axes),) or not (factors > 0).all():
        raise ValueError(f"scales must be {len(axes)} numbers above 0, not {factors.tolist()}")
    for axis, scale in zip(axes, factors, strict=True):
        if scale != 1:
            old = int(x.shape[axis])
            yield _Stretch(axis, old, int(scale * np.float32(old)), scale)


@translates("Resize", "Upsample")
def resize(node: Node, x: Value, *inputs: Any) -> Value:
    is_early = node.opset < 11 or node.kind == "Upsample"
    scales, targets, *_ = *(inputs if is_early else inputs[1:]), None, None
    mode = node.attribute("mode", "nearest")
    is_plain = not node.attribute("antialias") and node.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
    coordinates = "asymmetric" if is_early else node.attribute("coordinate_transformation_mode", "half_pixel")
    if mode not in ("nearest", "linear") or not is_plain or coordinates == "tf_crop_and_resize":
        raise NoGraphForm
    stretches = list(_stretches(node, x, scales, targets))
    if mode == "linear":
        y = tensor(x).cast(FLOAT32)
        for stretch in stretches:
            y = functions.resize_linear(y, stretch.positions(coordinates), stretch.axis)
        return y.cast(x.dtype)
    for stretch in stretches:
        early_rounding = "ceil" if stretch.scale < 1 else "floor"
        nearest = _ROUNDINGS[early_rounding if is_early else node.attribute("nearest_mode", "round_prefer_floor")]
        places = np.clip(nearest(stretch.positions(coordinates)), 0, stretch.old - 1)
        x = rearranged(x, partial(functions.take, indices=places, axis=stretch.axis))
    return x
