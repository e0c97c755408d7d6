"""Dynamic range: floats meet 8-bit weights by being quantized in each run, with a scale for each row or image."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lowp._graph import build, functions
from lowp._graph.primitives import FLOAT32, INT8, INT32, UINT8
from lowp._graph.tensor import Coding, Tensor, constant, fma, maximum, minimum, select
from lowp.tflite._fixed_point import round_floats
from lowp.tflite._node import Unsupported
from lowp.tflite._windows import image_shape


class DynamicCodes(NamedTuple):
    """The scale and the zero point broadcast against the int8 codes."""

    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None  # int32

    def centred_sums(self, sums: Tensor, weight_sums: Tensor | np.ndarray) -> Tensor:
        """Takes the zero point's share off sums of products by the codes, and gives floats."""
        return (sums if self.zero_point is None else sums - self.zero_point * weight_sums).cast(FLOAT32)


def quantize(x: Tensor, axes: Iterable[int], *, is_asymmetric: bool) -> DynamicCodes:
    """Values that differ only along `axes` share a scale."""
    return (_asymmetric if is_asymmetric else _symmetric)(x, tuple(axes))


def _symmetric(x: Tensor, axes: Sequence[int]) -> DynamicCodes:
    reach = build.reduce("max", abs(x), axes)
    reach = select(reach > 0, reach, 127)
    return DynamicCodes(_to_codes(x * (127 / reach), 0), reach / 127, None)


def _asymmetric(x: Tensor, axes: Sequence[int]) -> DynamicCodes:
    top = maximum(build.reduce("max", x, axes), 0)
    span = top - minimum(build.reduce("min", x, axes), 0)
    scale = select(span > 0, span / 255, 1)
    zero_point = round_floats(fma(top / span, -255, 127), -128, 127)
    return DynamicCodes(_to_codes(x * (1 / scale), zero_point), scale, zero_point)


def _to_codes(steps: Tensor, zero_point: Tensor | int) -> Tensor:
    """Setting a float's last bit moves a tie away from zero, and changes how nothing else rounds."""
    return functions.round_to_codes((steps.bit_cast(INT32) | 1).bit_cast(FLOAT32), zero_point, INT8)


def quantize_images(x: Tensor, *, is_asymmetric: bool) -> DynamicCodes:
    """Each has a scale of its own. Whole lines are reduced, since a pixel may not fill a vector."""
    batch, height, width, channels = image_shape(x)
    lines = build.reshape(x, (batch, height, 1, width * channels))
    quantized = quantize(lines, [1, 2, 3], is_asymmetric=is_asymmetric)
    return quantized._replace(codes=build.reshape(quantized.codes, x.shape))


def signed(w: Tensor) -> Tensor:
    """Weights that floats are multiplied by. Early converters declared signed ones as uint8."""
    if w.dtype == FLOAT32:
        return w
    if w.dtype not in (INT8, UINT8) or w.coding is None:
        raise Unsupported(f"on floats, with {w.dtype} weights" + ("" if w.coding else " that have no scale"))
    return w.cast(INT8).coded(w.coding._replace(zero_point=0))


def real(w: Tensor) -> Tensor:
    """Weights with one scale, as floats."""
    coding = signed(w).coding
    return w if coding is None else signed(w).cast(FLOAT32) * coding.scale


def stacked(matrices: Sequence[Tensor]) -> Tensor:
    """The rows of all, so that one product serves for them."""
    parts = [signed(w) for w in matrices]
    whole = build.concatenate(parts, 0)
    scales = [np.broadcast_to(w.coding.scale, int(w.shape[0])) for w in parts if w.coding]
    return whole.coded(Coding(np.concatenate(scales), 0, 0)) if scales else whole


def product(x: Tensor, w: Tensor, *, is_asymmetric: bool) -> Tensor:
    """Floats of shape (..., M, K) times weights of shape (..., K, N), which may be floats too."""
    w = signed(w)
    if w.coding is None:
        return build.matmul(x, w)
    if w.coding.axis not in (None, w.ndim - 1):
        raise ValueError("its weights must have one scale, or one for each output channel")
    rows = quantize(x, [-1], is_asymmetric=is_asymmetric)
    if w.value is None:
        weight_sums = build.reduce("sum", w.cast(INT32), [-2])
    else:
        weight_sums = constant(w.value.sum(-2, INT32, keepdims=True))
    return rows.centred_sums(build.product(rows.codes, w), weight_sums) * (rows.scale * w.coding.scale)
