"""The fused operators that onnxruntime's optimizer saves for transformer encoders."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lowp._graph import build, functions
from lowp._graph.primitives import FLOAT32, INT32
from lowp._graph.sizes import Size
from lowp._graph.tensor import Tensor, apply, constant, select
from lowp.onnx._node import Node
from lowp.onnx._translate.codes import Dequantized, per_tensor
from lowp.onnx._translate.elementwise import biased
from lowp.onnx._translate.movement import gathered
from lowp.onnx._translate.products import matmul_integer_to_float
from lowp.onnx._translate.reductions import rms_norm
from lowp.onnx._translate.table import translates
from lowp.onnx._translate.values import NoGraphForm, Value, real, tensor

_EPSILON = 1e-12


def _padded(inputs: Sequence[Any], length: int) -> list[Any]:
    """With None for the inputs that a node leaves off the end. Any past `length` are for forms that lowp lacks."""
    if any(value is not None for value in inputs[length:]):
        raise NoGraphForm
    return [*inputs, *[None] * length][:length]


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
    ids, segment_ids, words, positions, segments, gamma, beta, mask, position_ids = _padded(inputs, 9)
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


def _heads(node: Node, x: Tensor) -> Tensor:
    """(batch, length, hidden) as (batch, heads, length, head size)."""
    (batch, length, hidden), heads = x.shape, node.attribute("num_heads")
    return build.transpose(build.reshape(x, (batch, length, heads, hidden // heads)), (0, 2, 1, 3))


def _columns(x: Tensor, widths: Sequence[Size]) -> list[Tensor]:
    return [build.slice_axis(x, -1, *ends) for ends in itertools.pairwise([0, *itertools.accumulate(widths)])]


def _visible_keys(mask: Tensor, batch: Size, keys: Size) -> Tensor:
    """From a mask of ones, from lengths, or from ends and then starts. It broadcasts to the scores."""
    if mask.ndim in (2, 3):
        queries = mask.shape[1] if mask.ndim == 3 else 1
        return build.reshape(mask, (mask.shape[0], 1, queries, mask.shape[-1])) > 0
    places = functions.arange(keys, mask.dtype)
    if mask.shape == (batch,):
        return places < build.reshape(mask, (batch, 1, 1, 1))
    if mask.shape != (2 * batch,):
        raise NoGraphForm
    ends, starts = (build.reshape(half, (batch, 1, 1, 1)) for half in _columns(mask, [batch, batch]))
    return (starts <= places) & (places < ends)


def _attend(node: Node, query: Tensor, key: Tensor, value: Tensor, mask: Value | None, bias: Value | None) -> Tensor:
    """Takes `_heads`, and gives (batch, length, hidden)."""
    if node.attribute("do_rotary") or node.attribute("past_present_share_buffer"):
        raise NoGraphForm
    (batch, heads, length, head_size), keys = query.shape, key.shape[2]
    scale = node.attribute("scale") or 1 / math.sqrt(head_size)
    scores = build.matmul(query, build.transpose(key, (0, 1, 3, 2))) * scale
    if bias is not None:
        scores = scores + real(bias)
    if mask is not None:
        hidden = constant(node.attribute("mask_filter_value", -10000.0), FLOAT32)
        scores = scores + select(_visible_keys(tensor(mask), batch, keys), 0, hidden)
    if node.attribute("unidirectional"):
        own_places = build.reshape(functions.arange(length, INT32), (length, 1))
        past = functions.size_as_tensor(keys - length, INT32)
        scores = select(functions.arange(keys, INT32) <= own_places + past, scores, np.finfo(FLOAT32).min)
    mixed = build.transpose(build.matmul(functions.softmax(scores), value), (0, 2, 1, 3))
    return build.reshape(mixed, (batch, length, heads * value.shape[3]))


def _self_attention(node: Node, merged: Tensor, mask: Value | None, past: Value | None, bias: Value | None) -> Any:
    """From Q, K and V side by side."""
    widths = node.attribute("qkv_hidden_sizes") or [merged.shape[-1] // 3] * 3
    query, key, value = (_heads(node, part) for part in _columns(merged, widths))
    if past is None and not any(node.outputs[1:]):
        return _attend(node, query, key, value, mask, bias)
    present = build.concatenate([build.reshape(part, (1, *part.shape)) for part in (key, value)], 0)
    if past is not None:
        present = build.concatenate([real(past), present], 3)
    key, value = (build.reshape(build.slice_axis(present, 0, i, i + 1), present.shape[1:]) for i in (0, 1))
    return _attend(node, query, key, value, mask, bias), present


@translates("com.microsoft.Attention")
def attention(node: Node, *inputs: Any) -> Any:
    x, weights, bias, mask, past, attention_bias = _padded(inputs, 6)
    return _self_attention(node, biased(build.matmul(real(x), real(weights)), bias), mask, past, attention_bias)


@translates("com.microsoft.QAttention")
def quantized_attention(node: Node, *inputs: Any) -> Any:
    x, w, bias, x_scale, w_scale, mask, x_zero_point, w_zero_point, past = _padded(inputs, 9)
    merged = matmul_integer_to_float(node, x, w, x_scale, w_scale, x_zero_point, w_zero_point, bias)
    return _self_attention(node, merged.tensor, mask, past, None)


@translates("com.microsoft.MultiHeadAttention")
def multi_head_attention(node: Node, *inputs: Any) -> tuple[Value, ...]:
    *parts, bias, mask, attention_bias, past_key, past_value = _padded(inputs, 8)
    if any(part is None or part.ndim != 3 for part in parts):  # the packed forms
        raise NoGraphForm
    biases = [None] * 3 if bias is None else _columns(real(bias), [part.shape[-1] for part in parts])
    query, key, value = (_heads(node, biased(*pair)) for pair in zip(parts, biases, strict=True))
    if past_key is not None:
        key, value = build.concatenate([real(past_key), key], 2), build.concatenate([real(past_value), value], 2)
    return _attend(node, query, key, value, mask, attention_bias), key, value
