"""Nearest, linear and cubic Resize, and Upsample, one axis at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from lowp._graph import build, functions
from lowp._graph.primitives import FLOAT32, INT32
from lowp._graph.sizes import Size, count
from lowp._graph.tensor import Tensor, apply, clip, constant, select
from lowp.onnx._node import Node
from lowp.onnx._translate.movement import rearranged
from lowp.onnx._translate.table import translates
from lowp.onnx._translate.values import NoGraphForm, Value, known, sizes, tensor

# Whether a position goes up, by how far it is past an element.
_GOES_UP: dict[str, Callable[[Tensor], Tensor]] = {
    "ceil": lambda past: past > 0,
    "floor": lambda past: past >= 1,
    "round_prefer_ceil": lambda past: past >= 0.5,
    "round_prefer_floor": lambda past: past > 0.5,
}
_EXACT_IN_FLOAT32 = 2**24
_LARGEST_TERM = 2**10


def _real(size: Size) -> Tensor:
    return functions.size_as_tensor(size, FLOAT32)


class _Stretch(NamedTuple):
    axis: int
    old: Size
    new: Size
    scale: Tensor

    def positions(self, coordinates: str) -> Tensor:
        """Where each result lies in the input. onnxruntime computes this in float32, which decides ties."""
        places = functions.arange(self.new, FLOAT32)
        if coordinates in ("align_corners", "pytorch_half_pixel") and self.new == 1:
            return places
        match coordinates:
            case "asymmetric":
                return places / self.scale
            case "align_corners":
                return places * _real(self.old - 1) / _real(self.new - 1)
            case "half_pixel" | "pytorch_half_pixel":
                return (places + 0.5) / self.scale - 0.5
            case "tf_half_pixel_for_nn":
                return (places + 0.5) / self.scale
        raise NoGraphForm


@lru_cache(maxsize=64)
def _as_ratio(scale: np.float32) -> tuple[int, int, int]:
    """A fraction, and the size below which multiplying by it and by `scale` in float32 give the same floor."""
    top, bottom = Fraction(float(scale)).limit_denominator(_LARGEST_TERM).as_integer_ratio()
    if not 0 < top < _LARGEST_TERM or np.float32(top / bottom) != scale:
        return 0, 1, 0
    if top / bottom == float(scale):
        return top, bottom, _EXACT_IN_FLOAT32 // top
    # Up to here rounding moves a product by less than 1 / bottom, so only a whole one can get another floor.
    limit = _EXACT_IN_FLOAT32 // (4 * top)
    olds = np.arange(0, limit, bottom)
    wrong = olds[np.floor(scale * olds.astype(FLOAT32)) != olds * top // bottom]
    return top, bottom, int(wrong.min(initial=limit))


def _scaled_size(old: Size, scale: np.float32) -> Size:
    """The floor of their product in float32. Where a fraction gives the same, the size can stay symbolic."""
    top, bottom, limit = _as_ratio(scale)
    return old * top // bottom if old < limit else int(scale * np.float32(int(old)))


def _stretches(node: Node, x: Value, scales: Value | None, targets: Value | None) -> Iterator[_Stretch]:
    """The axes that change."""
    axes = [build.check_axis(axis, x.ndim) for axis in node.attribute("axes") or range(x.ndim)]
    if targets is not None and count(targets.shape) != 0:
        for axis, size in zip(axes, sizes(targets), strict=True):
            if size != x.shape[axis]:
                yield _Stretch(axis, x.shape[axis], size, _real(size) / _real(x.shape[axis]))
        return
    factors = np.array(node.attribute("scales", []), FLOAT32) if scales is None else known(scales)
    if factors.shape != (len(axes),) or not ((factors > 0) & np.isfinite(factors)).all():
        raise ValueError(f"scales must be {len(axes)} numbers above 0, not {factors.tolist()}")
    for axis, scale in zip(axes, factors, strict=True):
        if scale != 1:
            yield _Stretch(axis, x.shape[axis], _scaled_size(x.shape[axis], scale), constant(scale))


def _is_early(node: Node) -> bool:
    """Whether it has the inputs and the defaults from before opset 11."""
    return node.opset < 11 or node.kind == "Upsample"


def _coordinates(node: Node) -> str:
    return "asymmetric" if _is_early(node) else node.attribute("coordinate_transformation_mode", "half_pixel")


def _is_plain(node: Node) -> bool:
    stretches = node.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
    return stretches and not node.attribute("antialias") and _coordinates(node) != "tf_crop_and_resize"


def _is_nearest(node: Node, *_: Any) -> bool:
    return node.attribute("mode", "nearest") == "nearest" and _is_plain(node)


def _cubic(node: Node) -> Callable[[Tensor, Tensor, int], Tensor]:
    slope, excludes_outside = node.attribute("cubic_coeff_a", -0.75), bool(node.attribute("exclude_outside"))
    return partial(functions.resize_cubic, slope=slope, excludes_outside=excludes_outside)


@translates("Resize", "Upsample", keeps_codes=_is_nearest)
def resize(node: Node, x: Value, *inputs: Any) -> Value:
    mode = node.attribute("mode", "nearest")
    modes = ("nearest", "linear", "cubic") if x.dtype == FLOAT32 else ("nearest", "linear")
    if mode not in modes or not _is_plain(node):
        raise NoGraphForm
    scales, targets, *_ = *(inputs if _is_early(node) else inputs[1:]), None, None
    coordinates = _coordinates(node)
    stretches = list(_stretches(node, x, scales, targets))
    if mode != "nearest":
        y, interpolate = tensor(x).cast(FLOAT32), _cubic(node) if mode == "cubic" else functions.resize_linear
        for stretch in stretches:
            y = interpolate(y, stretch.positions(coordinates), stretch.axis)
        return y.cast(x.dtype)
    for stretch in stretches:
        rounding = node.attribute("nearest_mode", "round_prefer_floor")
        if _is_early(node):
            rounding = "ceil" if known(stretch.scale) < 1 else "floor"
        positions = stretch.positions(coordinates)
        below = apply("floor", positions)
        nearest = select(_GOES_UP[rounding](positions - below), below + 1, below)
        places = clip(nearest, 0, _real(stretch.old - 1)).cast(INT32)
        x = rearranged(x, partial(build.gather, indices=places, axis=stretch.axis))
    return x
