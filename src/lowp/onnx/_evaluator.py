"""Running one node on ONNX's reference evaluator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from lowp.onnx._node import Node, Operator


def evaluate(node: Node, new_ops: Sequence[type[OpRun]] = ()) -> Callable[..., Sequence[Any]]:
    """A function from the node's inputs to its outputs."""
    outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in node.outputs]
    graph = onnx.helper.make_graph([node.proto], node.name, [], outputs)
    try:
        evaluator = ReferenceEvaluator(graph, opsets=dict(node.opsets), new_ops=list(new_ops))
    except RuntimeError as error:
        raise NotImplementedError(
            f"{node} cannot run on lowp or on ONNX's reference evaluator, at opsets {dict(node.opsets)}; "
            "export the model with standard operators and without onnxruntime's graph optimizations, or, if the "
            "quantizer made this node, pass it op_types_to_quantize=['Conv', 'Gemm', 'MatMul']"
        ) from error

    def run(*inputs: Any) -> Sequence[Any]:
        return evaluator.run(None, dict(zip(node.inputs, inputs, strict=True)))  # type: ignore[return-value]

    return run


def standard_operator(node: Node, opset: int, **attributes: Any) -> Operator:
    """The evaluator's operator of the same name as `node`, from the standard domain at `opset` or later.

    `attributes`, if any, replace the node's own.
    """
    proto = onnx.helper.make_node(node.proto.op_type, node.inputs, node.outputs, node.name, **attributes)
    if not attributes:
        proto.attribute.extend(node.proto.attribute)
    run = evaluate(Node(proto, {"": max(opset, node.opsets.get("", opset))}))
    return lambda *inputs: run(*inputs)[0]
