"""MatMulBnb4: each weight is one of 16 fixed levels, times the largest magnitude in its block."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from lowp._graph import build
from lowp._graph.tensor import constant
from lowp._spec.blocks import HALF_RUN, TABLE_BITS, BlockArrays, pack_codes
from lowp.onnx._node import Node
from lowp.onnx._translate.products import float_layer
from lowp.onnx._translate.rounded import Linear
from lowp.onnx._translate.table import translates
from lowp.onnx._translate.values import Value, known, real

MATMUL_BNB4 = "com.microsoft.MatMulBnb4"
_FP4_MAGNITUDES = np.array([0, 1, 128, 192, 64, 96, 32, 48]) / 192
_NF4 = [
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
]
# By `quant_type`: the levels, and the integer for 1 that leaves them the least error in 8 bits.
_LEVELS = {0: np.array([*_FP4_MAGNITUDES, *-_FP4_MAGNITUDES], np.float32), 1: np.array(_NF4, np.float32)}
_UNITS = {0: 120, 1: 112}


def why_not_bnb4(node: Node) -> str | None:
    quant_type, block_size = node.attribute("quant_type"), node.attribute("block_size", 0)
    if quant_type in _LEVELS and block_size > 0:
        return None
    return (
        f"MatMulBnb4 needs a quant_type of 0 (FP4) or 1 (NF4) and a positive block_size, not {quant_type} and "
        f"{block_size}; use a copy of the model that is quantized so"
    )


def _runs_in_blocks(node: Node, *_: Value) -> bool:
    return bool(node.attribute("transB", 1)) and _span(node) % HALF_RUN == 0


def _span(node: Node) -> int:
    """lowp's block size. The file's blocks run on from one column to the next, so it must divide a column too."""
    return math.gcd(node.attribute("K"), node.attribute("block_size"))


def _read(node: Node, b: np.ndarray, absmax: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The codes, (N, K), and the largest magnitude of each span of them."""
    k, n, block_size = (node.attribute(name) for name in ("K", "N", "block_size"))
    byte_count, blocks = -(-n * k // 2), -(-n * k // block_size)
    if b.dtype != np.uint8 or b.size != byte_count:
        raise ValueError(f"B must be {byte_count} values of uint8, not {b.size} of {b.dtype}")
    if absmax.size != blocks or not np.isfinite(absmax).all():
        raise ValueError(f"absmax must have a finite value for each of {blocks} blocks, but is {absmax!r}")
    codes = np.stack([b >> 4, b & 15], axis=-1).ravel()[: n * k]
    starts = np.arange(0, n * k, _span(node))
    return codes.reshape(n, k), absmax.ravel()[starts // block_size].reshape(n, k // _span(node))


@translates(MATMUL_BNB4, multiplies_integers=_runs_in_blocks)
def matmul_bnb4(node: Node, a: Value, b: Value, absmax: Value) -> Value:
    x, quant_type = real(a), node.attribute("quant_type")
    codes, peaks = _read(node, known(b), known(absmax))
    if not _runs_in_blocks(node):
        w = _LEVELS[quant_type][codes] * peaks.repeat(_span(node), axis=1)
        return float_layer(node.rewritten("MatMul", []), x, constant(w.T if node.attribute("transB", 1) else w))
    n, k = codes.shape
    unit = _UNITS[quant_type]
    table = (np.rint(_LEVELS[quant_type] * unit) + unit).astype(np.uint8)
    scale = (peaks / unit).astype(np.float32)
    weights = BlockArrays(pack_codes(codes, TABLE_BITS), k, _span(node), -unit, scale, table=table)
    return Linear(partial(build.block_product, x, weights), (*x.shape[:-1], n))
