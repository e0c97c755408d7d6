"""Why a model does not suit lowp, and what can be done by someone who may have only the file."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from lowp._spec.checks import printable
from lowp.onnx._graph import Graph
from lowp.onnx._node import Node, standard_domain, walk
from lowp.onnx._translate import TRANSLATORS

_LAYERS = ("Attention", "Conv", "ConvTranspose", "FusedConv", "FusedGemm", "FusedMatMul", "Gemm", "MatMul")
_MARKS_OF_A_QUANTIZER = ("Quantize", "QLinear", "QOrdered", "QMoE", "FpQ4")
_MOST_NAMES = 5


def listed(nodes: Sequence[Node]) -> str:
    """Nodes of one kind."""
    if len(nodes) == 1:
        return str(nodes[0])
    names = ", ".join(repr(node.name) for node in nodes[:_MOST_NAMES])
    others = f" and {len(nodes) - _MOST_NAMES} more" if len(nodes) > _MOST_NAMES else ""
    return printable(f"nodes {names}{others} ({nodes[0].kind})")


def why_no_integer_layer(graph: Graph, can_round: bool) -> str:
    """`can_round` is whether `bits` would apply to any of it."""
    op_types = {proto.op_type for proto in walk(node.proto for node in graph.nodes)}
    if op_types.isdisjoint(_LAYERS):
        return "it has no product or convolution"
    if "QuantizeLinear" in op_types:
        return (
            "it is quantized in a form that runs in floats; use a copy with 8-bit activations and weights, "
            "float32 or float16 scales, and one scale for each activation"
        )
    if "DequantizeLinear" in op_types:
        return "only its weights are quantized; use a copy whose activations are quantized too"
    by_bits = "pass bits=8 to quantize its products' weights, or " if can_round else ""
    return (
        f"no product or convolution in it has two 8-bit operands; {by_bits}use an int8 copy of it, or make one with "
        "quantize_static or quantize_dynamic from onnxruntime.quantization"
    )


def why_unsupported(node: Node) -> str:
    """The message for a node that neither lowp nor ONNX's reference evaluator can run."""
    domain, op_type = standard_domain(node.proto.domain), node.proto.op_type
    if domain not in node.opsets:
        return f"the model is not valid, as it imports no opset of the domain {domain!r}"
    if not domain and onnx.defs.has(op_type):
        return (
            f"lowp lacks its form in opset {node.opset}; bring the file to another opset with "
            "onnx.version_converter.convert_version, or run it with onnxruntime"
        )
    if node.kind in TRANSLATORS:
        return (
            "lowp has this operator, but not with these dtypes, inputs or attributes; use a float32 or int8 copy of "
            "the model that onnxruntime has not optimized, or run it with onnxruntime"
        )
    if not domain:
        return f"onnx {onnx.__version__} does not define it; if it is a newer operator, run `pip install -U onnx`"
    if domain.startswith("ai.onnx"):
        return "lowp lacks this operator; run the model with onnxruntime"
    if not domain.startswith(("com.microsoft", "com.ms.")):
        return "it is a custom operator; run the model with the library that defines it"
    if any(mark in op_type for mark in _MARKS_OF_A_QUANTIZER):
        return (
            "it is an operator of onnxruntime's quantizer that lowp lacks; use another quantized copy of the model, "
            "or quantize the float one with op_types_to_quantize=['Conv', 'Gemm', 'MatMul']"
        )
    return (
        "it is one of onnxruntime's own operators that lowp lacks; use a copy of the model that has standard "
        "operators and that onnxruntime has not optimized, or run it with onnxruntime"
    )
