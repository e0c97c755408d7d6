"""What the attention operators share. *Heads* are tensors of shape (batch, heads, tokens, size)."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lowp._graph import build, functions
from lowp._graph.operators.attention import attend, check_shapes
from lowp._graph.primitives import INT32
from lowp._graph.sizes import Size
from lowp._graph.tensor import Tensor, apply, select
from lowp._spec.attention import Zeroed
from lowp.onnx._node import Node

HEADS_FIRST = (0, 2, 1, 3)  # it is its own inverse


def by_token(x: Tensor, heads: Size | None) -> Tensor:
    """(batch, tokens, hidden) as (batch, tokens, heads, size)."""
    if x.ndim != 3 or not heads or heads < 0 or x.shape[2] % heads:
        raise ValueError(f"a tensor of shape {x.shape} cannot be (batch, tokens, hidden) with {heads} heads")
    return build.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads))


def as_heads(x: Tensor, heads: Size | None) -> Tensor:
    return x if x.ndim == 4 else build.transpose(by_token(x, heads), HEADS_FIRST)


def joined(x: Tensor) -> Tensor:
    """The inverse of `by_token`."""
    return build.reshape(x, (*x.shape[:2], x.shape[2] * x.shape[3]))


def split(x: Tensor, axis: int, widths: Sequence[Size]) -> list[Tensor]:
    return [build.slice_axis(x, axis, *ends) for ends in itertools.pairwise([0, *itertools.accumulate(widths)])]


def own_places(queries: Size, first: Size | Tensor) -> Tensor:
    """A column of each query's place among the keys."""
    offset = first if isinstance(first, Tensor) else functions.size_as_tensor(first, INT32)
    return build.reshape(functions.arange(queries, INT32), (queries, 1)) + offset


def causal_ends(queries: Size, first: Size | Tensor) -> Tensor:
    return own_places(queries, first) + 1


def scale_of(node: Node, query: Tensor) -> float:
    return node.attribute("scale") or 1 / math.sqrt(query.shape[3] or 1)


@dataclass
class Attending:
    """The terms of `attend`, and `softcap` and `sinks`, which it lacks.

    With either of those two, or if the model outputs the scores, attention is built from products and Maps.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    bias: Tensor | None = None
    starts: Tensor | None = None
    ends: Tensor | None = None
    softcap: float = 0
    sinks: Tensor | None = None  # for each head, the score of one more key, whose value is 0

    def add_bias(self, bias: Tensor) -> None:
        self.bias = bias if self.bias is None else self.bias + bias

    def result(self) -> Tensor:
        """(batch, queries, heads, size). A query whose keys are all masked gives 0."""
        if self.softcap > 0 or self.sinks is not None:
            return build.transpose(self._by_group(self.shares, self.value), HEADS_FIRST)
        heads = self.query, self.key, self.value
        return attend(*heads, self.scale, bias=self.bias, starts=self.starts, ends=self.ends, zeroed=Zeroed.MASKED)

    def _by_group(self, rows: Tensor, matrices: Tensor) -> Tensor:
        batch, heads, queries, size = rows.shape
        groups = matrices.shape[1]
        product = build.matmul(build.reshape(rows, (batch, groups, heads // groups * queries, size)), matrices)
        return build.reshape(product, (batch, heads, queries, matrices.shape[3]))

    @cached_property
    def products(self) -> Tensor:
        check_shapes(self.query, self.key, self.value)
        return self._by_group(self.query, build.transpose(self.key, (0, 1, 3, 2))) * self.scale

    @cached_property
    def capped(self) -> Tensor:
        return functions.tanh(self.products / self.softcap) * self.softcap if self.softcap > 0 else self.products

    @cached_property
    def scores(self) -> Tensor:
        scores = self.capped if self.bias is None else self.capped + build.broadcast(self.bias, self.capped.shape)
        places = functions.arange(self.key.shape[2], INT32)
        if self.starts is not None:
            scores = select(self.starts <= places, scores, -np.inf)
        return scores if self.ends is None else select(places < self.ends, scores, -np.inf)

    @cached_property
    def shares(self) -> Tensor:
        peak = build.reduce("max", self.scores, [3])
        if self.sinks is None:
            return select(apply("equal", peak, -np.inf), 0, functions.softmax(self.scores))
        sinks = build.reshape(self.sinks, (-1, 1, 1))
        peak = apply("maximum", peak, sinks)
        weights = functions.quick_exp(self.scores - peak)
        return weights / (build.reduce("sum", weights, [3]) + functions.quick_exp(sinks - peak))
