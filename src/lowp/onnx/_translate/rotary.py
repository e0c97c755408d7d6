"""Rotary embeddings, which turn pairs of a head's values by angles that depend on its token's position."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lowp._graph import build, functions
from lowp._graph.sizes import Size, count
from lowp._graph.tensor import Tensor, fma
from lowp.onnx._node import Node
from lowp.onnx._translate.heads import HEADS_FIRST, by_token, joined, split
from lowp.onnx._translate.table import translates
from lowp.onnx._translate.values import Value, real, shared, tensor


class Turns(NamedTuple):
    """Both broadcast to (batch, tokens, heads, 2, pairs), or with the last two swapped if pairs are `interleaved`."""

    cosines: Tensor
    sines: Tensor  # negated for the first of each pair
    interleaved: bool

    def applied(self, x: Tensor) -> Tensor:
        """To the start of each head of (batch, tokens, heads, size)."""
        *outer, size = x.shape
        inner = self.sines.shape[-2:]
        if (width := count(inner)) > size:
            raise ValueError(f"the rotary tables turn {width} values, but a head has only {size}")
        part, rest = split(x, 3, [width, size - width])
        pairs = build.reshape(part, (*outer, *inner))
        partners = build.slice_axis(pairs, -1 if self.interleaved else -2, None, None, -1)
        turned = build.reshape(fma(partners, self.sines, pairs * self.cosines), part.shape)
        return turned if width == size else build.concatenate([turned, rest], 3)


def turns(cosines: Value, sines: Value, positions: Value | None, interleaved: bool, width: Size = 0) -> Turns:
    """`positions` is (batch, tokens), and picks rows of the tables. Without it they are (batch, tokens, pairs)."""
    tables = [real(table) for table in (cosines, sines)]
    if positions is not None:
        tables = [build.gather(table, tensor(positions)) for table in tables]
    pairs = width // 2 or cosines.shape[-1]
    if cosines.shape != sines.shape or tables[0].ndim != 3 or pairs > cosines.shape[-1]:
        raise ValueError(f"rotary tables of shapes {cosines.shape} and {sines.shape} do not fit {pairs} pairs a token")
    shape = (*tables[0].shape[:2], 1, *((pairs, 1) if interleaved else (1, pairs)))
    cos, sin = (build.reshape(build.slice_axis(table, 2, 0, pairs), shape) for table in tables)
    return Turns(cos, sin * np.array([-1, 1] if interleaved else [[-1], [1]], np.float32), interleaved)


def _rotated(node: Node, x: Value, cosines: Value, sines: Value, positions: Value | None) -> Tensor:
    width = node.attribute("rotary_embedding_dim", 0)
    angles = shared(turns, cosines, sines, positions, bool(node.attribute("interleaved")), width)
    if x.ndim == 4:
        return build.transpose(angles.applied(build.transpose(real(x), HEADS_FIRST)), HEADS_FIRST)
    heads = node.attribute("num_heads") or x.shape[-1] // (2 * cosines.shape[-1] or 1)
    return joined(angles.applied(by_token(real(x), heads)))


@translates("RotaryEmbedding")
def rotary_embedding(node: Node, x: Value, cosines: Value, sines: Value, positions: Value | None = None) -> Value:
    return _rotated(node, x, cosines, sines, positions)


def counting_from(first: Value, tokens: Size) -> Tensor:
    """Positions, given only the first."""
    return build.reshape(tensor(first), (1, 1)) + functions.arange(tokens, first.dtype)


@translates("com.microsoft.RotaryEmbedding")
def onnxruntime_rotary_embedding(node: Node, x: Value, positions: Value, cosines: Value, sines: Value) -> Value:
    if positions.ndim < 2:
        positions = shared(counting_from, positions, x.shape[-2])
    return _rotated(node, x, cosines, sines, positions)
