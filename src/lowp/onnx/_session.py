"""The public session."""

from __future__ import annotations

import warnings
from typing import Any

import onnx

from lowp import _store
from lowp._cache import Cache
from lowp._float_mode import in_default_float_mode
from lowp._graph.runner import Arrays, Content, Segment
from lowp._graph.session import BaseSession, Outline, team_of
from lowp._graph.tensor import Source
from lowp._operations import ModelLayer, Operations
from lowp._spec.checks import check_integer
from lowp.onnx._advice import why_no_integer_layer
from lowp.onnx._graph import Graph
from lowp.onnx._node import standard_domain
from lowp.onnx._numpy_share import Tally, WarningRunner
from lowp.onnx._operations import OnnxOperations
from lowp.onnx._ports import coded_input, coded_output
from lowp.onnx._program import OnnxProgram, Settings
from lowp.onnx._reading import ModelContents, ModelSource
from lowp.onnx._refusals import refuse
from lowp.onnx._stored import digest_of, read_with_digest


class _Unopened:
    """An `OnnxProgram` that is made only when it is needed, which it is not while the cache has plans."""

    def __init__(self, contents: ModelContents, settings: Settings) -> None:
        self._contents, self._settings = contents, settings
        self._programs: Cache[None, OnnxProgram] = Cache(1)

    @property
    def program(self) -> OnnxProgram:
        return self._programs.get(None) or self._programs.keep(None, self._open())

    @in_default_float_mode
    def _open(self) -> OnnxProgram:
        model, initializers = self._contents
        opsets = {standard_domain(opset.domain): opset.version for opset in model.opset_import}
        program = OnnxProgram(Graph(model.graph, opsets, initializers), self._settings)
        refuse(program.refusals)
        return program

    def outline(self) -> Outline:
        graph, lowp_nodes = self.program.graph, list(self.program.lowp_nodes())
        required = [coded_input(graph, port) for name, port in graph.inputs.items() if name not in graph.constants]
        optional = [port for name, port in graph.inputs.items() if name in graph.constants]
        warning = None
        if not lowp_nodes:
            warning = f"nothing in this model runs on lowp, as {why_no_integer_layer(graph, self.program.could_round)}"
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
    `bits`, from 2 to 8, quantizes the constant float weights of its products, as `lowp.Dense` does.
    `threads` is the most that one run may use, in place of `lowp.set_num_threads`.
    Constant weights are packed in the first run. Many threads may call `run` at once.
    """

    def __init__(self, path_or_model: ModelSource, *, bits: int | None = None, threads: int | None = None) -> None:
        if warning := self._load(path_or_model, bits, threads).warning:
            warnings.warn(warning, stacklevel=2)

    def _load(self, path_or_model: ModelSource, bits: int | None, threads: int | None) -> Outline:
        team_of(threads)  # before the slow part
        bits = None if bits is None else check_integer("bits", bits, (2, 8))
        return self._open(*read_with_digest(path_or_model), bits, threads)

    def _open(self, contents: ModelContents, digest: str, bits: int | None, threads: int | None) -> Outline:
        self._contents = contents
        self._bits = bits
        self._threads = threads
        settings = Settings(team_of(threads), bits, Tally())
        self._format = _Unopened(contents, settings)
        digest = _store.digest(digest, bits)
        outline = Outline.cached(digest, self._format.outline)
        content = Content(digest, list(contents.initializers.values()))
        super().__init__(outline, WarningRunner(settings.tally, self._format, content, settings.team))
        return outline

    def __getstate__(self) -> dict[str, Any]:
        """The model itself, so that it opens on any CPU and without its file."""
        model, initializers = self._contents
        options = {"bits": self._bits, "threads": self._threads}
        return {"model": model.SerializeToString(), "initializers": initializers, **options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        contents = ModelContents(onnx.ModelProto.FromString(state["model"]), state["initializers"])
        self._open(contents, digest_of(contents), state.get("bits"), state["threads"])

    def layers(self) -> list[ModelLayer]:
        """Each integer product and convolution, in order, as a prepared layer with the names of its tensors."""
        return self._operations().layers()

    def _operations(self) -> Operations:
        return OnnxOperations(self._format.program.graph, self)
