"""Float weights that a session quantizes, as `lowp.Dense` would."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from lowp._blocks.fit import fit_blocks
from lowp._graph import build
from lowp._graph.operators.dense import dense
from lowp._graph.primitives import FLOAT32
from lowp._graph.sizes import Shape
from lowp._graph.tensor import Tensor, constant
from lowp._quantize import quantize
from lowp._spec.blocks import RUN
from lowp.onnx._translate.values import Deferred, Light, Value


@dataclass(eq=False)
class Rounded(Light):
    """Finite floats, which are (N, K) if `is_transposed` and otherwise (K, N). Only a product sees them rounded."""

    floats: np.ndarray
    is_transposed: bool
    bits: int

    @property
    def shape(self) -> Shape:
        return self.floats.shape

    def build(self) -> Tensor:
        return constant(self.floats, FLOAT32)

    def product(self, x: Tensor) -> Linear:
        return Linear(partial(self._multiply, x), (*x.shape[:-1], self.shape[0 if self.is_transposed else 1]))

    @cached_property
    def _multiply(self) -> Callable[..., Tensor]:
        matrix = self.floats.T if self.is_transposed else self.floats
        if self.bits < 8:
            return partial(build.block_product, weights=fit_blocks(matrix, self.bits, RUN))
        quantized = quantize(matrix, axis=1)
        return partial(dense, codes=quantized.values, scale=quantized.scale)


@dataclass(eq=False)
class Linear(Deferred):
    """A product of floats by constant weights, which can still take in a bias."""

    multiply: Callable[..., Tensor]  # takes the keyword `bias`
    sizes: Shape
    bias: np.ndarray | None = None

    @property
    def shape(self) -> Shape:
        return self.sizes

    def build(self) -> Tensor:
        return self.multiply(bias=self.bias)

    def plus(self, addend: Value) -> Linear | None:
        if self.bias is not None or not isinstance(addend, np.ndarray) or addend.dtype != FLOAT32:
            return None
        is_by_column = 0 < addend.ndim <= self.ndim and addend.size == addend.shape[-1] == self.shape[-1]
        return replace(self, bias=addend.ravel()) if is_by_column and np.isfinite(addend).all() else None
