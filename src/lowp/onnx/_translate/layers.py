"""An integer product or convolution, and the nodes after it that become its output stage."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lowp._graph import ops
from lowp._graph.primitives import FLOAT32, INT32, INT64
from lowp._graph.sizes import Shape, same
from lowp._graph.tensor import Tensor, clip, constant
from lowp._spec.checks import limits
from lowp._spec.stages import Accumulator, Dequantize, FloatScale
from lowp.onnx._translate.values import Deferred, Encoding, Value, tensor

_UNBOUNDED = (-np.inf, np.inf)


class Contraction(NamedTuple):
    """Exact sums, with output channels as their last axis."""

    multiply: Callable[..., Tensor]  # takes the keywords `bias`, `output` and `factor` of `build.product`
    arrange: Callable[[Tensor], Tensor]  # into ONNX's layout
    shape: Shape  # in that layout
    channel_axis: int | None  # in that layout, from the end
    correction: Tensor | None = None  # for zero points that `multiply` cannot take: added to its sums, in int64

    def wide_sums(self) -> Tensor:
        sums = self.multiply(output=Accumulator(np.int64))
        return sums if self.correction is None else sums + self.correction

    def per_channel(self, value: Value) -> Tensor | None:
        """A constant that broadcasts to the arranged result, as a vector, if it has one element or one a channel."""
        array = value.value if isinstance(value, Tensor) else value
        if not isinstance(array, np.ndarray) or array.dtype != FLOAT32 or array.ndim > len(self.shape):
            return None
        axis = self.channel_axis
        fits = array.size == 1 or (
            axis is not None and -axis <= array.ndim and array.size == array.shape[axis] == self.shape[axis]
        )
        return constant(array.ravel()) if fits else None


@dataclass(eq=False)
class Sums(Deferred):
    """The result of MatMulInteger or ConvInteger, perhaps cast to float32."""

    layer: Contraction
    is_cast: bool = False

    @property
    def shape(self) -> Shape:
        return self.layer.shape

    @property
    def dtype(self) -> np.dtype:
        return FLOAT32 if self.is_cast else INT32

    def build(self) -> Tensor:
        layer = self.layer
        return layer.arrange((layer.multiply() if layer.correction is None else layer.wide_sums()).cast(self.dtype))

    def times(self, multiplier: Value) -> Scaled | None:
        """With a constant scale, a computed scalar, or the product of the two that dynamic quantization makes."""
        if not self.is_cast or multiplier.dtype != FLOAT32 or multiplier.ndim > self.ndim:
            return None
        factor, scale = split_scale(tensor(multiplier))
        vector = self.layer.per_channel(scale)
        return None if vector is None else Scaled(self.layer, vector, factor, requantizes=False, label=self.label)


def split_scale(scale: Tensor) -> tuple[Tensor | None, Tensor]:
    """A computed scalar, if there is one, and what it multiplies."""
    if isinstance(scale.op, ops.Map) and scale.op.primitive == "multiply":
        for factor, rest in (scale.inputs, scale.inputs[::-1]):
            if _is_one_element(factor) and rest.value is not None:
                return factor, rest
    if scale.value is None and _is_one_element(scale):
        return scale, constant(1, FLOAT32)
    return None, scale


def _is_one_element(x: Tensor) -> bool:
    return same(x.shape, [1] * x.ndim)


@dataclass(eq=False)
class Scaled(Deferred):
    """`clip(float32(sums + bias) * (factor * scale) + float_bias, *bounds)`. The terms broadcast to the sums."""

    layer: Contraction
    scale: Tensor
    factor: Tensor | None = None
    bias: Tensor | None = None
    float_bias: Tensor | None = None
    bounds: tuple[float, float] = _UNBOUNDED
    requantizes: bool = True  # goes to codes by one multiplication, as onnxruntime's fused layers do

    @property
    def shape(self) -> Shape:
        return self.layer.shape

    def plus(self, addend: Value) -> Scaled | None:
        vector = self.layer.per_channel(addend)
        if vector is None or self.float_bias is not None or self.bounds != _UNBOUNDED:
            return None
        return replace(self, float_bias=vector)

    def clipped(self, low: float, high: float) -> Scaled | None:
        if self.bounds != _UNBOUNDED or np.isnan([low, high]).any():
            return None
        return replace(self, bounds=(min(low, high), high))

    def build(self) -> Tensor:
        if self._fits_a_stage():
            clamp = None if self.bounds == _UNBOUNDED else self.bounds
            stage = Dequantize(_vector(self.scale), float_bias=_vector(self.float_bias), clamp=clamp)
            return self.layer.arrange(self.layer.multiply(bias=self._stage_bias(), output=stage, factor=self.factor))
        y = self._float_sums() * self._whole_scale()
        if self.float_bias is not None:
            y = y + self.float_bias
        return self.layer.arrange(y if self.bounds == _UNBOUNDED else clip(y, *self.bounds))

    def quantized(self, output: Encoding) -> Tensor:
        bounds = output.quantize(constant(self.bounds, FLOAT32)).value if self.bounds != _UNBOUNDED else ()
        if not self.requantizes or self.float_bias is not None or bounds is None:
            return super().quantized(output)
        low, high = sorted(map(int, bounds)) or limits(output.dtype)
        ratio, zero_point = self._whole_scale() / output.scale, output.zero_point.value
        if not (self._fits_a_stage() and _is_stage_scale(ratio)) or zero_point is None:
            return self.layer.arrange(output.round(self._float_sums() * ratio, (low, high)))
        stage = FloatScale(_vector(ratio), zero_point=zero_point.item(), dtype=output.dtype, clamp=(low, high))
        return self.layer.arrange(self.layer.multiply(bias=self._stage_bias(), output=stage))

    def _fits_a_stage(self) -> bool:
        biases = [bias for bias in (self.bias, self.float_bias) if bias is not None]
        return self.layer.correction is None and _is_stage_scale(self.scale) and all(map(_is_stage_term, biases))

    def _stage_bias(self) -> np.ndarray | None:
        bias, axis = _vector(self.bias), self.layer.channel_axis
        if bias is None or bias.size != 1 or axis is None:
            return bias
        return bias.repeat(int(self.shape[axis]))

    def _float_sums(self) -> Tensor:
        sums = self.layer.wide_sums()
        return (sums if self.bias is None else sums + self.bias.cast(INT64)).cast(FLOAT32)

    def _whole_scale(self) -> Tensor:
        return self.scale if self.factor is None else self.factor * self.scale


def _vector(term: Tensor | None) -> np.ndarray | None:
    return None if term is None or term.value is None else term.value.ravel()


def _is_stage_term(term: Tensor) -> bool:
    """Constant, finite, and the same for every row."""
    values = term.value
    return values is not None and all(size == 1 for size in values.shape[:-1]) and bool(np.isfinite(values).all())


def _is_stage_scale(scale: Tensor) -> bool:
    return scale.value is not None and _is_stage_term(scale) and not (scale.value < 0).any()
