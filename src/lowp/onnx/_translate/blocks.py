"""Weights with a scale for each block: MatMulNBits, and a blocked DequantizeLinear before a product."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from lowp._blocks.weights import from_codes
from lowp._graph import build
from lowp._graph.primitives import FLOAT32
from lowp._graph.sizes import Shape
from lowp._graph.tensor import Tensor, constant
from lowp._spec.blocks import HALF_RUN, BlockArrays
from lowp.onnx._node import Node
from lowp.onnx._translate.table import always, translates
from lowp.onnx._translate.values import Light, NoGraphForm, Value, known, real

MATMUL_N_BITS = "com.microsoft.MatMulNBits"
_CODE_DTYPES = ("int2", "uint2", "int4", "uint4", "int8", "uint8")


@dataclass(eq=False)
class Blocked(Light):
    """The constant matrix `(codes - zero_point) * scale`, with blocks along `axis`."""

    codes: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray  # float32, shaped like the scale
    axis: int
    block_size: int

    @property
    def shape(self) -> Shape:
        return self.codes.shape

    def build(self) -> Tensor:
        blocks = np.arange(self.codes.shape[self.axis]) // self.block_size
        scale, zero_point = (term.take(blocks, self.axis) for term in (self.scale, self.zero_point))
        with np.errstate(all="ignore"):
            return constant((self.codes.astype(np.float32) - zero_point) * scale)

    def arrays(self) -> BlockArrays:
        """With `axis` as K. A zero point that all blocks share joins the codes, and so costs nothing."""
        codes, scale, zero_point = (x.T if self.axis else x for x in (self.codes, self.scale, self.zero_point))
        codes = codes.astype(np.int16)
        shared = round(float(zero_point.flat[0])) if zero_point.size else 0
        fits_int8 = codes.size and codes.min() >= shared - 128 and codes.max() <= shared + 127
        if fits_int8 and (zero_point == shared).all():
            return from_codes(codes - np.int16(shared), scale, None, self.block_size)
        return from_codes(codes, scale, -zero_point * scale, self.block_size)


def blocked(node: Node, codes: Value, scale: Value, zero_point: Value | None) -> Blocked:
    """What a DequantizeLinear with a `block_size` gives."""
    if not isinstance(codes, np.ndarray) or codes.ndim != 2 or codes.dtype.name not in _CODE_DTYPES:
        raise NoGraphForm
    if not (isinstance(scale, np.ndarray) and isinstance(zero_point, np.ndarray | None)) or scale.dtype != FLOAT32:
        raise NoGraphForm
    axis = build.check_axis(node.attribute("axis", 1), 2)
    block_size = node.attribute("block_size")
    shape = tuple(-(-size // block_size) if index == axis else size for index, size in enumerate(codes.shape))
    zero_point = np.zeros_like(scale) if zero_point is None else zero_point.astype(np.float32)
    if scale.shape != shape or zero_point.shape != shape:
        raise NoGraphForm
    return Blocked(codes, scale, zero_point, axis, block_size)


def are_block_weights(layer: Node, w: Any) -> bool:
    """Whether `w` has blocks that lowp can run, along the depth of this float product."""
    if not isinstance(w, Blocked) or "Conv" in layer.kind or w.axis != layer.attribute("transB", 0):
        return False
    return w.block_size % HALF_RUN == 0 and bool(np.isfinite(w.scale).all())


def _unpacked(name: str, packed: np.ndarray, bits: int, n: int, count: int) -> np.ndarray:
    """(count, n) fields, from n rows of bytes that each hold their first field lowest."""
    row_bytes = -(-count * bits // 8)
    if packed.dtype != np.uint8 or packed.size != n * row_bytes:
        raise ValueError(f"{name} must be {n * row_bytes} values of uint8, not {packed.size} of {packed.dtype}")
    fields = np.empty((n, row_bytes, 8 // bits), np.uint8)
    for place in range(8 // bits):
        fields[..., place] = packed.reshape(n, row_bytes) >> place * bits & 2**bits - 1
    return fields.reshape(n, row_bytes * 8 // bits)[:, :count].T


def why_not_n_bits(node: Node, groups: Any) -> str | None:
    k = node.attribute("K")
    bits = node.attribute("bits", 4)
    block_size = node.attribute("block_size")
    if bits not in (2, 4, 8) or not block_size or block_size % HALF_RUN or node.attribute("weight_prepacked"):
        return (
            f"MatMulNBits needs 2, 4 or 8 bits and a block_size that 16 divides, not {bits} and {block_size}, "
            "and weights that are not prepacked; use a copy of the model that is quantized so"
        )
    if isinstance(groups, np.ndarray) and not np.array_equal(np.sort(groups[:k]), np.arange(k) // block_size):
        return f"g_idx must put {block_size} rows in each group; use a copy of the model quantized without act-order"
    return None


def read_n_bits(
    node: Node, b: np.ndarray, scales: np.ndarray, zero_points: np.ndarray | None, groups: np.ndarray | None
) -> tuple[BlockArrays, np.ndarray | None]:
    """MatMulNBits' weights, and with `g_idx` the order in which they take x's values."""
    k, n = node.attribute("K"), node.attribute("N")
    bits, block_size = node.attribute("bits", 4), node.attribute("block_size")
    if reason := why_not_n_bits(node, groups):
        raise NotImplementedError(reason)
    blocks = -(-k // block_size)
    if scales.size != n * blocks:
        raise ValueError(f"scales must have {n * blocks} values, one for each block, not {scales.size}")
    codes = _unpacked("B", b, bits, n, blocks * block_size)[:k]
    scale = scales.reshape(n, blocks).T.astype(np.float32)
    if zero_points is None:
        zero_point = np.full_like(scale, 2 ** (bits - 1))
    elif zero_points.dtype == np.uint8:
        zero_point = _unpacked("zero_points", zero_points, bits, n, blocks).astype(np.float32)
    else:
        zero_point = zero_points.reshape(n, blocks).T.astype(np.float32)
    order = None
    if groups is not None:
        order = np.argsort(groups[:k], kind="stable")
        codes = codes[order]
    return Blocked(codes, scale, zero_point, 0, block_size).arrays(), order


@translates(MATMUL_N_BITS, multiplies_integers=always)
def matmul_n_bits(
    node: Node, a: Value, b: Value, scales: Value, zero_points: Any = None, groups: Any = None, bias: Any = None
) -> Value:
    x = real(a)
    zero_points, groups = (None if term is None else known(term) for term in (zero_points, groups))
    weights, order = read_n_bits(node, known(b), known(scales), zero_points, groups)
    if order is not None and x.shape[-1] == weights.depth:
        x = build.gather(x, constant(order), x.ndim - 1)
    if isinstance(bias, np.ndarray) and bias.shape == weights.shape[1:]:
        return build.block_product(x, weights, bias)
    y = build.block_product(x, weights)
    return y if bias is None else y + real(bias)
