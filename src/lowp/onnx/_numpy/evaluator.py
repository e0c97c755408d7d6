"""Running one node on ONNX's reference evaluator."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import onnx

from lowp.onnx._advice import why_unsupported
from lowp.onnx._node import Node, standard_domain

Operator: TypeAlias = Callable[..., Sequence[Any]]
"""From a node's inputs to its outputs, where None stands for an omitted one."""


def evaluated(node: Node, opsets: Mapping[str, int] | None = None) -> Operator:
    # Importing the evaluator takes longer than loading most models, and most never need it.
    from onnx.reference import ReferenceEvaluator

    from lowp.onnx._numpy.recurrent import RECURRENT

    wanted = list(filter(None, node.outputs))
    outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in wanted]
    graph = onnx.helper.make_graph([node.proto], node.name, [], outputs)
    graph.node[0].domain = standard_domain(node.proto.domain)
    try:
        evaluator = ReferenceEvaluator(graph, opsets=dict(opsets or node.opsets), new_ops=RECURRENT)
    except RuntimeError:
        # The evaluator's own message lists all its operators, and prints the file's text as it is.
        raise NotImplementedError(f"{node} cannot run: {why_unsupported(node)}") from None

    def run(*inputs: Any) -> Sequence[Any]:
        results = iter(evaluator.run(None, dict(zip(node.inputs, inputs, strict=False))))
        return [next(results) if name else None for name in node.outputs]

    return run


def standard_operator(node: Node, opset: int, op_type: str = "", /, **attributes: Any) -> Operator:
    """The standard domain's operator at `opset` or later. `attributes`, if any, replace the node's own."""
    standard = node.rewritten(op_type or node.proto.op_type, node.inputs, **(attributes or node.attributes))
    return evaluated(standard, {"": max(opset, node.opset)})
