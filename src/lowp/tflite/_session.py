"""The public session."""

from __future__ import annotations

from typing import Any

import numpy as np

from lowp import _store
from lowp._graph.runner import Content, Runner
from lowp._graph.session import BaseSession, Outline, team_of
from lowp._operations import ModelLayer, Operations
from lowp.tflite._file import File, ModelSource, read
from lowp.tflite._format import TfliteFormat
from lowp.tflite._operations import TfliteOperations


class Session(BaseSession):
    """A quantized .tflite model. Every tensor of codes has the bits that LiteRT's reference kernels give it.

    `path_or_bytes` is a file's path or its contents. `signature` chooses one of the model's signatures, and its names.
    `threads` is the most that one run may use, in place of `lowp.set_num_threads`.
    Many threads may call `run` at once. Those of a stateful model take turns.
    """

    def __init__(self, path_or_bytes: ModelSource, *, signature: str | None = None, threads: int | None = None) -> None:
        self._signature = signature
        self._open(read(path_or_bytes, signature), threads)

    @classmethod
    def _of(cls, file: File, threads: int | None) -> Session:
        session = cls.__new__(cls)
        session._open(file, threads)
        return session

    def _open(self, file: File, threads: int | None) -> None:
        self._file = file
        self._threads = threads
        team = team_of(threads)
        graphs = TfliteFormat(file)
        indices = [*file.inputs, *file.outputs]
        ports = [(i, file.tensors[i].name, file.tensors[i].shape, file.signatures[i]) for i in indices]
        digest = _store.digest(file.data, file.number, ports)
        runner = Runner(graphs, Content(digest, [np.frombuffer(file.data, np.uint8)]), team)
        super().__init__(Outline.cached(digest, graphs.outline), runner)
        self._fixed = file.fixed_inputs

    def __getstate__(self) -> dict[str, Any]:
        """The model itself, so that it opens on any CPU and without its file, and what its variables hold."""
        state = {name: array.copy() for name, array in self._runner.state.items()}
        return {"model": self._file.data, "signature": self._signature, "threads": self._threads, "state": state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._signature = state["signature"]
        self._open(read(state["model"], self._signature), state["threads"])
        self._runner.state.update({name: array.copy() for name, array in state["state"].items()})

    def layers(self) -> list[ModelLayer]:
        """Each integer product and convolution, in order, as a prepared layer with the names of its tensors."""
        return self._operations().layers()

    def _operations(self) -> Operations:
        return TfliteOperations(self._file, self.lowp_nodes, self._names)
