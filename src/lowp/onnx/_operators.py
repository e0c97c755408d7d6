"""Which code runs each kind of node. Kinds that are not listed go to ONNX's reference evaluator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx
from onnx.reference.op_run import OpRun

from lowp.onnx import _codes, _floats, _integer, _qlinear, _windows
from lowp.onnx._evaluator import evaluate
from lowp.onnx._node import Node, Operator, Step
from lowp.onnx._recurrent import RECURRENT
from lowp.onnx._remember import remember_last

ON_LOWP: dict[str, Callable[[Node], Operator]] = {
    "ConvInteger": _integer.integer_layer,
    "MatMulInteger": _integer.integer_layer,
    "QLinearConv": _integer.qlinear_layer,
    "QLinearMatMul": _integer.qlinear_layer,
    "com.microsoft.QGemm": _integer.qgemm,
}
_IN_NUMPY: dict[str, Callable[[Node], Operator]] = {
    "AveragePool": _windows.average_pool,
    "BatchNormalization": _floats.batch_normalization,
    "ConvTranspose": _floats.conv_transpose,
    "DequantizeLinear": _codes.dequantize_linear,
    "Erf": _floats.erf,
    "Hardmax": _floats.softmax_family,
    "LogSoftmax": _floats.softmax_family,
    "MaxPool": _windows.max_pool,
    "QuantizeLinear": _codes.quantize_linear,
    "Softmax": _floats.softmax_family,
    "Unsqueeze": _floats.unsqueeze,
    "com.microsoft.DequantizeLinear": _codes.dequantize_linear,
    "com.microsoft.QLinearAdd": _qlinear.add,
    "com.microsoft.QLinearAveragePool": _qlinear.average_pool,
    "com.microsoft.QLinearConcat": _qlinear.concat,
    "com.microsoft.QLinearGlobalAveragePool": _qlinear.global_average_pool,
    "com.microsoft.QLinearLeakyRelu": _qlinear.leaky_relu,
    "com.microsoft.QLinearMul": _qlinear.multiply,
    "com.microsoft.QLinearSigmoid": _qlinear.sigmoid,
    "com.microsoft.QLinearSoftmax": _qlinear.softmax,
    "com.microsoft.QLinearWhere": _qlinear.where,
    "com.microsoft.QuantizeLinear": _codes.quantize_linear,
}
_OWN = ON_LOWP | _IN_NUMPY


def step_for(node: Node) -> Step:
    # A second output (MaxPool's indices, BatchNormalization's statistics) is left to the evaluator.
    if node.kind not in _OWN or len(node.outputs) != 1:
        replaced = RECURRENT + _IN_SUBGRAPHS if node.subgraphs else RECURRENT
        return Step(node, node.inputs, node.outputs, evaluate(node, replaced))
    operator = _OWN[node.kind](node)
    return Step(node, node.inputs, node.outputs, lambda *inputs: [operator(*inputs)])


class _InSubgraph(OpRun):
    """One of the operators above, in the form that the evaluator needs for the bodies of If, Loop and Scan."""

    op_schema = None  # or the evaluator fills in the newest opset's default attributes

    def __init__(self, onnx_node: onnx.NodeProto, run_params: dict[str, Any]) -> None:
        super().__init__(onnx_node, run_params)
        self._step = remember_last(self._build)

    def _build(self, attributes: dict[str, Any]) -> Step:
        node = self.onnx_node
        proto = onnx.helper.make_node(
            node.op_type, node.input, node.output, node.name, domain=node.domain, **attributes
        )
        return step_for(Node(proto, self.run_params["opsets"]))

    def _run(self, *inputs: Any, **attributes: Any) -> Sequence[Any]:
        # Inside an operator that ONNX defines as a function, attributes are known only now.
        return tuple(self._step(attributes).run(*inputs))


_IN_SUBGRAPHS = [
    type(op_type, (_InSubgraph,), {"op_domain": domain})
    for domain, _, op_type in (kind.rpartition(".") for kind in _OWN)
]
