"""ONNX's Attention, and onnxruntime's Attention, QAttention and MultiHeadAttention."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx

from lowp._graph import build, functions
from lowp._graph.primitives import BOOL, FLOAT32, INT32
from lowp._graph.sizes import Size
from lowp._graph.tensor import Tensor, constant, minimum, select
from lowp.onnx._node import Node
from lowp.onnx._translate.elementwise import biased
from lowp.onnx._translate.heads import (
    HEADS_FIRST,
    Attending,
    as_heads,
    causal_ends,
    joined,
    own_places,
    scale_of,
    split,
)
from lowp.onnx._translate.products import matmul_integer_to_float
from lowp.onnx._translate.rounded import Rounded
from lowp.onnx._translate.table import always, padded, translates
from lowp.onnx._translate.values import NoGraphForm, Value, real, shared, tensor

_LONGEST_WINDOW = 2**30  # which keeps a span within int32
_SCORES = ("products", "capped", "scores", "shares")  # by qk_matmul_output_mode


def _with_past(past: Value | None, new: Tensor) -> Tensor:
    return new if past is None else build.concatenate([real(past), new], 2)


def _mask_as_bias(mask: Value, keys: Size) -> Tensor:
    """Keys past its end are hidden."""
    bias = select(tensor(mask), constant(0, FLOAT32), -np.inf) if mask.dtype == BOOL else tensor(mask).cast(FLOAT32)
    if mask.ndim and mask.shape[-1] < keys:
        return build.pad(bias, [*[(0, 0)] * (mask.ndim - 1), (0, keys - mask.shape[-1])], -np.inf)
    return bias


def _spans(queries: Size, past: Size, lengths: Value | None, left: int, right: int) -> tuple[Tensor | None, ...]:
    """`left` and `right` are how far a query sees, or are negative for no limit."""
    ends = None if lengths is None else build.reshape(tensor(lengths).cast(INT32), (-1, 1, 1, 1))
    own = own_places(queries, past if ends is None else ends - functions.size_as_tensor(queries, INT32))
    if right >= 0:
        reach = own + (min(right, _LONGEST_WINDOW) + 1)
        ends = reach if ends is None else minimum(reach, ends)
    return own - min(left, _LONGEST_WINDOW) if left >= 0 else None, ends


@translates("Attention")
def attention(node: Node, *inputs: Any) -> tuple[Value, ...]:
    q, k, v, mask, past_key, past_value, lengths = padded(inputs, 7)
    if node.attribute("softmax_precision") == onnx.TensorProto.DOUBLE:
        raise NoGraphForm
    if (past_key is None) != (past_value is None) or not (past_key is None or lengths is None):
        raise ValueError("past_key and past_value must come together, and without nonpad_kv_seqlen")
    query = as_heads(real(q), node.attribute("q_num_heads"))
    key = _with_past(past_key, as_heads(real(k), node.attribute("kv_num_heads")))
    value = _with_past(past_value, as_heads(real(v), node.attribute("kv_num_heads")))
    scale = node.attribute("scale", scale_of(node, query))
    terms = Attending(query, key, value, scale, softcap=node.attribute("softcap", 0))
    if mask is not None:
        terms.add_bias(shared(_mask_as_bias, mask, key.shape[2]))
    left = node.attribute("left_window_size", -1)
    right = 0 if node.attribute("is_causal") else node.attribute("right_window_size", -1)
    past = 0 if past_key is None else past_key.shape[2]
    terms.starts, terms.ends = shared(_spans, query.shape[2], past, lengths, left, right)
    y = joined(terms.result()) if q.ndim == 3 else build.transpose(terms.result(), HEADS_FIRST)
    if any(node.outputs[3:]):
        return y, key, value, getattr(terms, _SCORES[node.attribute("qk_matmul_output_mode", 0)])
    return y, key, value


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
    ends, starts = (build.reshape(half, (batch, 1, 1, 1)) for half in split(mask, 0, [batch, batch]))
    return (starts <= places) & (places < ends)


def _padding_as_bias(mask: Value, batch: Size, keys: Size, hidden: float) -> Tensor:
    return select(_visible_keys(tensor(mask), batch, keys), 0, constant(hidden, FLOAT32))


def _terms(node: Node, query: Tensor, key: Tensor, value: Tensor, mask: Value | None, bias: Value | None) -> Attending:
    """Reads the attributes and the mask that onnxruntime's attention operators share."""
    if node.attribute("do_rotary") or node.attribute("past_present_share_buffer"):
        raise NoGraphForm
    batch, _, queries, _ = query.shape
    keys = key.shape[2]
    terms = Attending(query, key, value, scale_of(node, query), None if bias is None else real(bias))
    if mask is not None:
        terms.add_bias(shared(_padding_as_bias, mask, batch, keys, node.attribute("mask_filter_value", -10000.0)))
    if node.attribute("unidirectional"):
        terms.ends = shared(causal_ends, queries, keys - queries)
    return terms


def _self_attention(node: Node, merged: Tensor, mask: Value | None, past: Value | None, bias: Value | None) -> Any:
    """From Q, K and V side by side."""
    widths = node.attribute("qkv_hidden_sizes") or [merged.shape[-1] // 3] * 3
    query, key, value = (as_heads(part, node.attribute("num_heads")) for part in split(merged, -1, widths))
    if past is None and not any(node.outputs[1:]):
        return joined(_terms(node, query, key, value, mask, bias).result())
    present = build.concatenate([build.reshape(part, (1, *part.shape)) for part in (key, value)], 0)
    if past is not None:
        present = build.concatenate([real(past), present], 3)
    key, value = (build.reshape(half, present.shape[1:]) for half in split(present, 0, [1, 1]))
    return joined(_terms(node, query, key, value, mask, bias).result()), present


@translates("com.microsoft.Attention")
def projected_attention(node: Node, *inputs: Any) -> Any:
    x, weights, bias, mask, past, attention_bias = padded(inputs, 6)
    merged = weights.product(real(x)) if isinstance(weights, Rounded) else build.matmul(real(x), real(weights))
    return _self_attention(node, biased(merged, bias), mask, past, attention_bias)


@translates("com.microsoft.QAttention", multiplies_integers=always)
def quantized_attention(node: Node, *inputs: Any) -> Any:
    x, w, bias, x_scale, w_scale, mask, x_zero_point, w_zero_point, past = padded(inputs, 9)
    merged = matmul_integer_to_float(node, x, w, x_scale, w_scale, x_zero_point, w_zero_point, bias)
    return _self_attention(node, merged.tensor, mask, past, None)


def _unpacked(x: Value) -> list[Tensor]:
    """Each part of (batch, tokens, heads, parts, size), as (batch, tokens, hidden)."""
    if x.ndim != 5:
        return [real(x)]
    batch, tokens, heads, parts, size = x.shape
    return [build.reshape(part, (batch, tokens, heads * size)) for part in split(real(x), 3, [1] * parts)]


@translates("com.microsoft.MultiHeadAttention")
def multi_head_attention(node: Node, *inputs: Any) -> tuple[Value, ...]:
    *given, bias, mask, attention_bias, past_key, past_value = padded(inputs, 8)
    parts = [part for x in given if x is not None for part in _unpacked(x)]
    if len(parts) != 3:
        shapes = [x.shape for x in given if x is not None]
        raise ValueError(f"tensors of shapes {shapes} are not a query, a key and a value, whether packed or not")
    if bias is not None:
        # Keys and values that come as heads are another run's, and have their bias already.
        biases = split(real(bias), 0, [part.shape[-1] for part in parts])
        parts = [part + term if part.ndim == 3 else part for part, term in zip(parts, biases, strict=True)]
    query, key, value = (as_heads(part, node.attribute("num_heads")) for part in parts)
    key, value = _with_past(past_key, key), _with_past(past_value, value)
    terms = _terms(node, query, key, value, mask, attention_bias)
    return joined(terms.result()), key, value, *([terms.scores] if any(node.outputs[3:]) else [])
