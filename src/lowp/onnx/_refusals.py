"""What cannot run, told from the file alone, so that loading names all of it at once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from lowp.onnx._advice import listed, why_unsupported
from lowp.onnx._graph import Graph
from lowp.onnx._node import Node
from lowp.onnx._translate.bitsandbytes import MATMUL_BNB4, why_not_bnb4
from lowp.onnx._translate.blocks import MATMUL_N_BITS, why_not_n_bits
from lowp.onnx._translate.codes import DEQUANTIZERS, QUANTIZERS
from lowp.onnx._translate.grouped_attention import LACKING_IN_GROUPS
from lowp.onnx._translate.recurrent import lacking_activations

_WEIGHTS_OF_CONVOLUTIONS = {"ConvInteger": 1, "QLinearConv": 3}
_LACKING_DTYPES = ("bfloat16", "float4", "float64", "float8")
_OF_ATTENTION = ("do_rotary", "past_present_share_buffer")
_LACKING_ATTRIBUTES = {
    "com.microsoft.Attention": _OF_ATTENTION,
    "com.microsoft.DynamicQuantizeLSTM": ("input_forget",),
    "com.microsoft.GroupQueryAttention": LACKING_IN_GROUPS,
    "com.microsoft.MultiHeadAttention": _OF_ATTENTION,
    "com.microsoft.QAttention": _OF_ATTENTION,
    "LSTM": ("input_forget",),
}
_MOST_INPUTS = {
    "com.microsoft.Attention": 6,
    "com.microsoft.GroupQueryAttention": 16,
    "com.microsoft.MultiHeadAttention": 8,
}


class Refusal(NamedTuple):
    node: Node
    reason: str


def refuse(refusals: Iterable[Refusal]) -> None:
    """Raises if there are any, with a line for each kind of node and reason."""
    groups: dict[tuple[str, str], list[Node]] = {}
    for node, reason in refusals:
        groups.setdefault((node.kind, reason), []).append(node)
    if groups:
        lines = [f"{listed(nodes)} cannot run: {reason}" for (_, reason), nodes in groups.items()]
        raise NotImplementedError("\n".join(lines))


def why_not_this_form(graph: Graph, constants: Mapping[str, Any], node: Node) -> str | None:
    """For a kind of node that lowp has."""
    if lacking := [name for name in _LACKING_ATTRIBUTES.get(node.kind, ()) if node.attribute(name)]:
        return f"lowp has this operator, but not with {' or '.join(lacking)}; run the model with onnxruntime"
    if (most := _MOST_INPUTS.get(node.kind)) and any(node.inputs[most:]):
        return f"lowp has this operator, but only its first {most} inputs; run the model with onnxruntime"
    if node.kind.endswith(("GRU", "LSTM", "RNN")) and (lacking := lacking_activations(node)):
        return f"lowp has this operator, but not with the activations {lacking}; run the model with onnxruntime"
    declared = [constants.get(name, graph.inputs.get(name)) for name in node.inputs]
    is_only_native = node.kind.startswith("com.microsoft.") and node.kind not in (*QUANTIZERS, *DEQUANTIZERS)
    if is_only_native and any(str(getattr(value, "dtype", None)).startswith(_LACKING_DTYPES) for value in declared):
        return why_unsupported(node)
    if node.kind in _WEIGHTS_OF_CONVOLUTIONS:
        shape = getattr(declared[_WEIGHTS_OF_CONVOLUTIONS[node.kind]], "shape", None)
        if shape is not None and len(shape) > 4:
            return (
                f"lowp convolves in one or two dimensions, but w has shape {tuple(shape)}; "
                "use a copy of the model in QDQ form, where such a convolution runs in floats"
            )
    if node.kind == MATMUL_N_BITS:
        return why_not_n_bits(node, constants.get(node.input(4)))
    if node.kind == MATMUL_BNB4:
        return why_not_bnb4(node)
    if node.kind == "Scan" and node.opset < 9:
        return (
            f"Scan needs opset 9 or later, not {node.opset}; "
            "bring the file to a later one with onnx.version_converter.convert_version"
        )
    return None
