"""MatMulNBits on float16, which the graph lacks. The product itself still runs on lowp."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from lowp._dense import Dense
from lowp.onnx._node import Node
from lowp.onnx._translate.blocks import read_n_bits


class MatMulNBits:
    """It packs the weights again only if a run gives other arrays."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._latest: tuple[Sequence[Any], Dense, np.ndarray | None] | None = None

    def __call__(self, x: np.ndarray, *inputs: Any) -> list[np.ndarray]:
        padded: tuple[Any, ...] = (*inputs, None, None, None)
        parts, bias = padded[:4], padded[4]
        latest = self._latest
        if latest is None or not all(map(operator.is_, latest[0], parts)):
            weights, order = read_n_bits(self._node, *parts)
            latest = self._latest = parts, Dense._from_blocks(None, *weights), order
        _, dense, order = latest
        y = dense((x if order is None else x[..., order]).astype(np.float32))
        return [(y if bias is None else y + bias).astype(x.dtype)]
