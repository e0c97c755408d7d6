"""The public session."""

from __future__ import annotations

import warnings
from typing import Any

from lowp._graph.model import Model, Step
from lowp._graph.session import BaseSession
from lowp._operations import ModelLayer, Operations
from lowp.onnx._advice import why_no_integer_layer
from lowp.onnx._graph import Graph
from lowp.onnx._node import standard_domain
from lowp.onnx._operations import OnnxOperations
from lowp.onnx._ports import coded_input, coded_output
from lowp.onnx._program import Program
from lowp.onnx._reading import ModelSource, read_model


class Session(BaseSession):
    """An ONNX model that runs natively. A node that has no native form runs in NumPy, and `explain` shows it.

    `path_or_model` is a path, an `onnx.ModelProto` (left unchanged) or a serialized model.
    Constant weights are packed in the first run. Many threads may call `run` at once.
    """

    def __init__(self, path_or_model: ModelSource) -> None:
        model, initializers = read_model(path_or_model)
        opsets = {standard_domain(opset.domain): opset.version for opset in model.opset_import}
        graph = Graph(model.graph, opsets, initializers)
        self._program = Program(graph)
        required = [coded_input(graph, port) for name, port in graph.inputs.items() if name not in graph.constants]
        optional = [port for name, port in graph.inputs.items() if name in graph.constants]
        outputs = [coded_output(graph, port) for port in graph.outputs]
        super().__init__(required, outputs, graph.names, list(self._program.lowp_nodes()), optional)
        if not self.lowp_nodes:
            warnings.warn(f"nothing in this model runs on lowp, as {why_no_integer_layer(graph)}", stacklevel=2)

    def layers(self) -> list[ModelLayer]:
        """Each integer product and convolution, in order, as a prepared layer with the names of its tensors."""
        return self._operations().layers()

    def _operations(self) -> Operations:
        return OnnxOperations(self._program.graph, self)

    def _run(self, names: tuple[str, ...], feeds: dict[str, Any]) -> list[Any]:
        plan = self._program.plan(names, feeds)
        return plan.run(self._require(plan.inputs, feeds))

    def _whole_model(self, feeds: dict[str, Any]) -> tuple[Model, list[str]] | None:
        return self._program.plan(self._output_names, feeds).whole_model(feeds)

    def _explain(self, names: tuple[str, ...], feeds: dict[str, Any]) -> list[Step]:
        plan, steps = self._program.plan(names, feeds), list[Step]()
        plan.run(self._require(plan.inputs, feeds), steps)
        return steps
