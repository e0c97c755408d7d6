"""`lowp.Dense` in 8 bits: weights with a scale for each column, times rows that are quantized as they are read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowp._cpu import models as cpu
from lowp._graph import build, reference
from lowp._graph.ops import Native, Op, Operator
from lowp._graph.primitives import FLOAT32
from lowp._graph.rewriting import rewritten
from lowp._graph.tensor import Tensor, labelled, make
from lowp._spec.stages import Dequantize

_STEPS = 255  # in a row's range


def dense(x: Tensor, codes: np.ndarray, scale: np.ndarray, bias: np.ndarray | None = None) -> Tensor:
    """`x` is float32 (..., K) and `codes` int8 (K, N). The others are finite float32 (N,)."""
    k, n = codes.shape
    if not x.ndim or x.shape[-1] != k:
        raise ValueError(f"x must have shape (..., {k}) to match weights of shape {codes.shape}, not {x.shape}")
    rows = build.reshape(x, (1, k)) if x.ndim == 1 else x
    y = make(DenseProduct((codes,), scale, bias), [rows], (*rows.shape[:-1], n), FLOAT32)
    return build.reshape(y, (*x.shape[:-1], n))


@dataclass(frozen=True, eq=False)
class DenseProduct(Operator):
    """Each row is quantized as DynamicQuantizeLinear does a tensor. One that is not finite gives NaN."""

    codes: tuple[np.ndarray, ...]  # side by side
    scale: np.ndarray
    bias: np.ndarray | None

    def define(self, inputs: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
        is_finite = np.isfinite(inputs[0]).all(axis=-1, keepdims=True)
        x = np.where(is_finite, inputs[0], np.float32(0))
        below = -x.min(axis=-1, keepdims=True, initial=0)
        above = x.max(axis=-1, keepdims=True, initial=0)
        step = (above + below) / np.float32(_STEPS)
        step = np.where(np.isinf(step), ((above.astype(np.float64) + below) / _STEPS).astype(FLOAT32), step)
        step[step == 0] = 1
        zero_point = np.rint(below / step).clip(0, _STEPS)
        centred = (np.rint(x / step) + zero_point).clip(0, _STEPS) - zero_point
        # These sums are exact, since they stay below 2**53.
        sums = centred.astype(np.float64) @ np.hstack(self.codes).astype(np.float64)
        y = (sums + 0.0).astype(FLOAT32) * (step * self.scale)  # an integer sum is never -0
        return np.where(is_finite, y if self.bias is None else y + self.bias, np.float32("nan"))

    def prepare(self, kernel: cpu.Kernel, tensor: Tensor) -> Native:
        stage = Dequantize(self.scale, float_bias=self.bias)
        product = cpu.DenseLayer(kernel, tensor.inputs[0].shape, np.hstack(self.codes), stage)
        form = None if product.form is None else (DenseProduct, product.form)
        return Native("dense", product.lower_floats, form, product.constants)

    def contiguous_axis(self, number: int) -> int | None:
        return -1


def with_siblings_joined(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Layers that read the same rows, as attention's three do, become one, so that those are quantized once."""
    families: dict[tuple[Tensor, bool], list[Tensor]] = {}
    for tensor in reference.ordered(outputs):
        if isinstance(tensor.op, DenseProduct):
            families.setdefault((tensor.inputs[0], tensor.op.bias is None), []).append(tensor)
    siblings = {member.op: family for family in families.values() if len(family) > 1 for member in family}
    parts: dict[Op, Tensor] = {}

    def joined(tensor: Tensor) -> Tensor:
        if tensor.op in siblings and tensor.op not in parts:
            parts.update(_as_parts_of_one(siblings[tensor.op], tensor.inputs[0]))
        return parts.get(tensor.op, tensor)

    return rewritten(outputs, joined) if siblings else list(outputs)


def _as_parts_of_one(family: Sequence[Tensor], rows: Tensor) -> Iterator[tuple[Op, Tensor]]:
    layers: list[Any] = [member.op for member in family]
    codes = tuple(part for layer in layers for part in layer.codes)
    scale = np.concatenate([layer.scale for layer in layers])
    bias = None if layers[0].bias is None else np.concatenate([layer.bias for layer in layers])
    with labelled(*(source for member in family for source in member.label)):
        whole = make(DenseProduct(codes, scale, bias), [rows], (*rows.shape[:-1], len(scale)), FLOAT32)
    start = 0
    for layer in layers:
        yield layer, build.slice_axis(whole, -1, start, start + len(layer.scale))
        start += len(layer.scale)
