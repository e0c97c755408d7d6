"""onnxruntime's GroupQueryAttention: a decoder's attention, with its rotary embedding and its cache."""

from __future__ import annotations

from typing import Any, NamedTuple

from lowp._graph import build, functions
from lowp._graph.operators.append import appended
from lowp._graph.primitives import FLOAT32, INT32
from lowp._graph.sizes import Size, count
from lowp._graph.tensor import Tensor, constant, maximum, minimum, select
from lowp._spec.symbols import larger
from lowp.onnx._node import Node
from lowp.onnx._translate.heads import HEADS_FIRST, Attending, by_token, joined, own_places, scale_of, split
from lowp.onnx._translate.reductions import rms_norm
from lowp.onnx._translate.rotary import counting_from, turns
from lowp.onnx._translate.table import padded, translates
from lowp.onnx._translate.values import NoGraphForm, Value, real, shared, sizes, tensor

LACKING_IN_GROUPS = ("kv_cache_bit_width", "qk_output", "sliding_window_cache")
_EPSILON = 1e-6


class _Places(NamedTuple):
    """Where each member of the batch has its tokens. Any padding comes after them."""

    cached: Tensor  # how many of the cache's rows hold tokens
    positions: Tensor  # of the new tokens
    starts: Tensor | None
    ends: Tensor


def _places(last: Value, tokens: Size, total: Size, window: int, is_causal: bool) -> _Places:
    """`last` is each member's length, less 1."""
    lengths = build.reshape(tensor(last).cast(INT32), (count(last.shape), 1, 1, 1)) + 1
    cached = lengths - functions.size_as_tensor(tokens, INT32)
    # Only a first prompt may be padded. Any other count that is negative stays so, for the error.
    is_padded = (functions.size_as_tensor(total - tokens, INT32) < 1) & (lengths > 0)
    cached = select(is_padded, maximum(cached, 0), cached)
    own = own_places(tokens, cached)
    starts = own + (1 - window) if window >= 0 else None
    ends = minimum(own + 1, lengths) if is_causal else lengths
    return _Places(cached, build.reshape(own, (own.shape[0], tokens)), starts, ends)


def _given_positions(positions: Value, tokens: Size, total: Size) -> Tensor:
    """For a first prompt, only the first one counts."""
    ids = tensor(positions)
    first = build.slice_axis(build.reshape(ids, [-1]), 0, 0, 1)
    is_first = functions.size_as_tensor(total - tokens, INT32) < 1
    return select(is_first, counting_from(first, tokens), ids)


def _by_token(node: Node, query: Value, key: Value | None, value: Value | None) -> list[Tensor]:
    heads = [node.attribute("num_heads"), *[node.attribute("kv_num_heads")] * 2]
    if key is None or value is None:
        return split(by_token(real(query), sum(heads)), 2, heads)
    return [by_token(real(x), count) for x, count in zip((query, key, value), heads, strict=True)]


def _normalized(node: Node, name: str, x: Tensor, weight: Value | None) -> Tensor:
    epsilon = node.attribute(f"{name}_norm_epsilon", node.attribute("qk_norm_epsilon", _EPSILON))
    return x if weight is None else rms_norm(x, weight, epsilon)


def _present(past: Value | None, new: Tensor, cached: Tensor, total: Size) -> Tensor:
    """A cache that was made with room to spare keeps its length."""
    rows = build.transpose(new, HEADS_FIRST)
    before = build.slice_axis(rows, 2, 0, 0) if past is None else real(past)
    return appended(before, rows, cached, larger(total, *before.shape[2:3]))


@translates("com.microsoft.GroupQueryAttention")
def group_query_attention(node: Node, *inputs: Any) -> tuple[Value, ...]:
    q, k, v, past_key, past_value, last, total_length, *optional = padded(inputs, 16)
    cosines, sines, positions, bias, sinks, key_scale, value_scale, query_weight, key_weight = optional
    if any(map(node.attribute, LACKING_IN_GROUPS)) or key_scale is not None or value_scale is not None:
        raise NoGraphForm
    query, key, value = _by_token(node, q, k, v)
    query = _normalized(node, "q", query, query_weight)
    key = _normalized(node, "k", key, key_weight)
    tokens = query.shape[1]
    (total,) = sizes(total_length)
    window = node.attribute("local_window_size", -1)
    is_causal = bool(node.attribute("causal", 1))
    places = shared(_places, last, tokens, total, window, is_causal)
    if node.attribute("do_rotary"):
        if cosines is None or sines is None:
            raise ValueError("do_rotary needs the inputs cos_cache and sin_cache")
        positions = places.positions if positions is None else shared(_given_positions, positions, tokens, total)
        angles = shared(turns, cosines, sines, positions, bool(node.attribute("rotary_interleaved")))
        query, key = angles.applied(query), angles.applied(key)
    presents = _present(past_key, key, places.cached, total), _present(past_value, value, places.cached, total)
    key, value = (build.slice_axis(present, 2, 0, total) for present in presents)
    terms = Attending(build.transpose(query, HEADS_FIRST), key, value, scale_of(node, query))
    terms.starts = places.starts
    terms.ends = places.ends
    terms.softcap = node.attribute("softcap", 0)
    if bias is not None:
        terms.add_bias(build.slice_axis(real(bias), -1, 0, total))
    if sinks is not None or node.attribute("smooth_softmax") == 1:
        terms.sinks = constant(0, FLOAT32) if sinks is None else real(sinks)
    return joined(terms.result()), *presents
