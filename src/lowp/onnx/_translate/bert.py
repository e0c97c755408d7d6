"""The fused operators that onnxruntime's optimizer saves for transformers, but for attention."""

from __future__ import annotations

from typing import Any

from lowp._graph import build, functions
from lowp._graph.primitives import INT32
from lowp._graph.tensor import Tensor, apply, constant
from lowp.onnx._node import Node
from lowp.onnx._translate.codes import Dequantized, per_tensor
from lowp.onnx._translate.elementwise import biased
from lowp.onnx._translate.movement import gathered
from lowp.onnx._translate.reductions import rms_norm
from lowp.onnx._translate.table import padded, translates
from lowp.onnx._translate.values import NoGraphForm, Value, real, tensor

_EPSILON = 1e-12


def _skip_outputs(node: Node, normal: Tensor, total: Tensor) -> tuple[Value, ...]:
    if any(node.outputs[1:3]):  # statistics for training
        raise NoGraphForm
    return normal, total, total, total


@translates("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(node: Node, x: Value, skip: Value, gamma: Value, beta: Any = None, bias: Any = None) -> Any:
    total, offset = biased(x, bias) + real(skip), None if beta is None else real(beta)
    normal = functions.layer_norm(total, real(gamma), offset, node.attribute("epsilon", _EPSILON))
    return _skip_outputs(node, normal, total)


@translates("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(node: Node, x: Value, skip: Value, gamma: Value, bias: Value | None = None) -> Any:
    total = biased(x, bias) + real(skip)
    return _skip_outputs(node, rms_norm(total, gamma, node.attribute("epsilon", _EPSILON)), total)


def _rows(table: Value, indices: Tensor) -> Tensor:
    return real(gathered(table, indices))


@translates("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(node: Node, *inputs: Any) -> tuple[Value, ...]:
    ids, segment_ids, words, positions, segments, gamma, beta, mask, position_ids = padded(inputs, 9)
    batch, length = ids.shape
    places = functions.arange(length, INT32) if position_ids is None else tensor(position_ids)
    total = _rows(words, tensor(ids)) + _rows(positions, places)
    if segment_ids is not None:
        total = total + _rows(segments, tensor(segment_ids))
    normal = functions.layer_norm(total, real(gamma), real(beta), node.attribute("epsilon", _EPSILON))
    if mask is None:
        return normal, build.broadcast(constant(0, INT32), [batch]), total
    lengths = build.reduce("sum", apply("equal", tensor(mask), 1).cast(INT32), [1])
    return normal, build.reshape(lengths, [batch]), total


@translates("com.microsoft.QEmbedLayerNormalization")
def quantized_embed_layer_norm(node: Node, *inputs: Any) -> tuple[Value, ...]:
    ids, mask = inputs[:2], inputs[7]
    tables = [
        None if codes is None else Dequantized(tensor(codes), per_tensor(scale, zero_point, codes.dtype))
        for codes, scale, zero_point in zip(inputs[2:7], inputs[8:13], inputs[13:18], strict=True)
    ]
    return embed_layer_norm(node, *ids, *tables, mask)
