"""GatherBlockQuantized: embeddings with a scale for each block. Only the chosen rows are unpacked."""

from __future__ import annotations

import numpy as np

from lowp._graph import build, functions
from lowp._graph.primitives import FLOAT32, INT32, INT64, UINT8
from lowp._graph.tensor import Tensor, constant, select
from lowp.onnx._node import Node
from lowp.onnx._translate.movement import from_the_start
from lowp.onnx._translate.table import translates
from lowp.onnx._translate.values import NoGraphForm, Value, known, real, tensor

_NIBBLE = 4


def _stored(codes: Value) -> Tensor:
    """As bytes. NumPy keeps each int4 or uint4 in the low half of one."""
    if codes.dtype == UINT8:
        return tensor(codes)
    if not isinstance(codes, np.ndarray) or codes.dtype.name not in ("int4", "uint4"):
        raise NoGraphForm
    return constant(known(codes).view(UINT8))


def _unpacked(stored: Tensor, dtype: np.dtype, bits: int) -> Tensor:
    """As int32. Along the last axis, each uint8 holds its first field lowest."""
    values = stored.cast(INT32)
    if dtype != UINT8:
        return (values << (32 - _NIBBLE)) >> (32 - _NIBBLE) if dtype.name == "int4" else values & (2**_NIBBLE - 1)
    fields = (build.reshape(values, (*values.shape, 1)) >> np.arange(0, 8, bits)) & (2**bits - 1)
    return build.reshape(fields, (*values.shape[:-1], values.shape[-1] * 8 // bits))


@translates("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    node: Node, data: Value, indices: Value, scales: Value, zero_points: Value | None = None
) -> Value:
    axis = build.check_axis(node.attribute("gather_axis", 0), data.ndim)
    blocked_axis = build.check_axis(node.attribute("quantize_axis", 1), data.ndim)
    bits = node.attribute("bits", 4)
    block_size = node.attribute("block_size", 128)
    is_packed = data.dtype == UINT8
    codes = _stored(data)
    if bits not in (2, 4, 8) or block_size < 1 or (is_packed and not axis < blocked_axis == data.ndim - 1):
        raise NoGraphForm
    length = data.shape[blocked_axis] * (8 // bits if is_packed else 1)
    blocks = tuple(-(-length // block_size) if each == blocked_axis else size for each, size in enumerate(data.shape))
    if scales.shape != blocks:
        raise ValueError(f"scales must have shape {blocks}, with a value for each block, not {scales.shape}")
    places = from_the_start(tensor(indices).cast(INT64), data.shape[axis])
    exists = (places >= 0) & (places < data.shape[axis])  # the operator defines other rows as zeros
    places = select(exists, places, 0)

    def chosen(terms: Tensor) -> Tensor:
        return build.gather(terms, places / block_size if axis == blocked_axis else places, axis)

    def for_each_code(terms: Tensor) -> Tensor:
        moved_axis = blocked_axis if blocked_axis < axis else blocked_axis + places.ndim - 1
        return terms if axis == blocked_axis else functions.take(terms, np.arange(length) // block_size, moved_axis)

    steps = _unpacked(build.gather(codes, places, axis), data.dtype, bits)
    if zero_points is not None:
        steps = steps - for_each_code(_unpacked(chosen(_stored(zero_points)), data.dtype, bits))
    elif is_packed:
        steps = steps - 2 ** (bits - 1)
    rows = steps.cast(FLOAT32) * for_each_code(chosen(real(scales)))
    return select(build.reshape(exists, (*exists.shape, *[1] * (data.ndim - 1 - axis))), rows, 0)
