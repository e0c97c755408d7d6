"""The public session."""

from __future__ import annotations

import warnings
from typing import Any

import onnx

from lowp._cache import Cache
from lowp._cpu import Team
from lowp._graph.runner import Arrays, Content, Runner, Segment
from lowp._graph.session import BaseSession, Outline, team_of
from lowp._graph.tensor import Source
from lowp._operations import ModelLayer, Operations
from lowp.onnx._advice import why_no_integer_layer
from lowp.onnx._graph import Graph
from lowp.onnx._node import standard_domain
from lowp.onnx._operations import OnnxOperations
from lowp.onnx._ports import coded_input, coded_output
from lowp.onnx._program import Program
from lowp.onnx._reading import Contents, ModelSource
from lowp.onnx._stored import digest_of, read_with_digest


class _Unopened:
    """A `Program` that is made only when it is needed, which it is not while the cache has plans."""

    def __init__(self, contents: Contents, team: Team | None) -> None:
        self._contents, self._team = contents, team
        self._programs: Cache[None, Program] = Cache(1)

    @property
    def program(self) -> Program:
        return self._programs.get(None) or self._programs.keep(None, self._open())

    def _open(self) -> Program:
        model, initializers = self._contents
        opsets = {standard_domain(opset.domain): opset.version for opset in model.opset_import}
        return Program(Graph(model.graph, opsets, initializers), self._team)

    def outline(self) -> Outline:
        graph, lowp_nodes = self.program.graph, list(self.program.lowp_nodes())
        required = [coded_input(graph, port) for name, port in graph.inputs.items() if name not in graph.constants]
        optional = [port for name, port in graph.inputs.items() if name in graph.constants]
        warning = None if lowp_nodes else f"nothing in this model runs on lowp, as {why_no_integer_layer(graph)}"
        outputs = [coded_output(graph, port) for port in graph.outputs]
        return Outline(required, outputs, graph.names, lowp_nodes, optional, warning)

    def translate(self, task: Any, arrays: Arrays) -> Segment:
        return self.program.translate(task, arrays)

    def run_in_numpy(self, node: int, arrays: Arrays) -> Arrays:
        return self.program.run_in_numpy(node, arrays)

    def source(self, node: int) -> Source:
        return self.program.source(node)


class Session(BaseSession):
    """An ONNX model that runs natively. A node that has no native form runs in NumPy, and `explain` shows it.

    `path_or_model` is a path, an `onnx.ModelProto` (left unchanged) or a serialized model.
    `threads` is the most that one run may use, in place of `lowp.set_num_threads`.
    Constant weights are packed in the first run. Many threads may call `run` at once.
    """

    def __init__(self, path_or_model: ModelSource, *, threads: int | None = None) -> None:
        team_of(threads)  # before the slow part
        if warning := self._open(*read_with_digest(path_or_model), threads).warning:
            warnings.warn(warning, stacklevel=2)

    def _open(self, contents: Contents, digest: str, threads: int | None) -> Outline:
        self._contents, self._threads, team = contents, threads, team_of(threads)
        self._format, weights = _Unopened(contents, team), list(contents.initializers.values())
        outline = Outline.cached(digest, self._format.outline)
        super().__init__(outline, Runner(self._format, Content(digest, weights), team))
        return outline

    def __getstate__(self) -> dict[str, Any]:
        """The model itself, so that it opens on any CPU and without its file."""
        model, initializers = self._contents
        return {"model": model.SerializeToString(), "initializers": initializers, "threads": self._threads}

    def __setstate__(self, state: dict[str, Any]) -> None:
        contents = Contents(onnx.ModelProto.FromString(state["model"]), state["initializers"])
        self._open(contents, digest_of(contents), state["threads"])

    def layers(self) -> list[ModelLayer]:
        """Each integer product and convolution, in order, as a prepared layer with the names of its tensors."""
        return self._operations().layers()

    def _operations(self) -> Operations:
        return OnnxOperations(self._format.program.graph, self)
