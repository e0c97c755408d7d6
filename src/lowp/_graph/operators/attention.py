"""Softmax of queries times keys, times values, with no array of all the scores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from lowp._cpu.kernels import Kernel
from lowp._cpu.ops.attention.lower import lower
from lowp._graph import build, functions, ops, reference
from lowp._graph.primitives import FLOAT32, INT32, fma
from lowp._graph.tensor import Tensor, as_tensor, make, placeholder
from lowp._spec.attention import Zeroed
from lowp._spec.checks import check_dtype, limits

_READ_IN_VECTORS = (0, 2, 6)  # the queries, the values and the bias


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: Any,
    *,
    bias: Tensor | None = None,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    zeroed: Zeroed = Zeroed.WITHOUT_KEYS,
) -> Tensor:
    """Takes (batch, heads, tokens, size), and gives (batch, queries, heads, size of a value).

    Neighbouring heads of queries may share one of keys and values. `bias` broadcasts to (batch, heads, queries, keys).
    A query sees only its *span* of keys: `starts` and `ends` are int32, and broadcast to (batch, heads, queries, 1).
    """
    check_shapes(query, key, value)
    rows = query.shape[:3]
    floats = [query, key, value, build.reshape(as_tensor(scale, FLOAT32), ())]
    bounds = 0 if starts is None else starts, limits(INT32)[1] if ends is None else ends
    spans = [build.broadcast(as_tensor(bound, INT32), (*rows, 1)) for bound in bounds]
    biases = [] if bias is None else [build.broadcast(bias, (*rows, key.shape[2]))]
    for operand in *floats, *biases:
        check_dtype("attention's operands", operand.dtype, [FLOAT32])
    for bound in spans:
        check_dtype("attention's spans", bound.dtype, [INT32])
    batch, heads, queries = rows
    return make(Attention(zeroed), [*floats, *spans, *biases], (batch, queries, heads, value.shape[3]), FLOAT32)


def check_shapes(query: Tensor, key: Tensor, value: Tensor) -> None:
    agree = query.ndim == key.ndim == value.ndim == 4 and key.shape[:3] == value.shape[:3]
    if not agree or query.shape[::3] != key.shape[::3] or key.shape[1] == 0 or query.shape[1] % key.shape[1]:
        raise ValueError(
            "attention needs queries (B, G * H, L, D), keys (B, H, S, D) and values (B, H, S, E), "
            f"not {query.shape}, {key.shape} and {value.shape}; check the model's inputs"
        )


@dataclass(frozen=True, eq=False)
class Attention(ops.Operator):
    """The inputs are the queries, keys, values, scale, starts, ends and perhaps a bias. For the keys in a query's span:

    score  = fma(query . key, scale, bias)           the product is a `MatMul`'s chain
    weight = exp(score - greatest score)
    result = (weights . values) * (1 / sum(weights))  a chain in order of the keys, and a `Reduce`'s sum
    """

    zeroed: Zeroed

    def define(self, inputs: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
        query, key, value, scale, starts, ends, *bias = inputs
        key, value = (np.repeat(x, query.shape[1] // x.shape[1], axis=1) for x in (key, value))
        places = np.arange(key.shape[2])
        seen = (starts <= places) & (places < ends)
        products = reference.define(ops.MatMul(), [query, key.swapaxes(2, 3)], seen.shape, FLOAT32)
        scores = np.where(seen, fma(products, scale, bias[0]) if bias else products * scale, -np.inf)
        peak = np.fmax.reduce(scores, axis=3, keepdims=True, initial=-np.inf)
        weights = _exp(scores - np.where(peak == -np.inf, 0, peak))
        total = reference.define(ops.Reduce("sum", (3,)), [weights], peak.shape, FLOAT32)
        sums = np.zeros((*query.shape[:3], value.shape[3]), FLOAT32)
        for place in places:
            added = fma(weights[..., place, None], value[:, :, None, place], sums)
            sums = np.where(seen[..., place, None], added, sums)
        is_zeroed = ~seen.any(axis=3, keepdims=True)
        is_zeroed |= (total == 0) & (self.zeroed >= Zeroed.MASKED)
        is_zeroed |= np.isnan(total) & (self.zeroed >= Zeroed.UNDEFINED)
        return np.where(is_zeroed, 0, sums * (1 / total)).swapaxes(1, 2)

    def prepare(self, kernel: Kernel, tensor: Tensor) -> ops.Native:
        return ops.Native("attention", partial(lower, kernel.isa, self.zeroed), form=(Attention, self.zeroed))

    def contiguous_axis(self, number: int) -> int | None:
        return -1 if number in _READ_IN_VECTORS else None

    def is_quick_to_define(self, tensor: Tensor) -> bool:
        return False


def _exp(values: np.ndarray) -> np.ndarray:
    x = placeholder("x", values.shape, FLOAT32)
    return reference.run([functions.quick_exp(x)], {x: values}, {})[0]
