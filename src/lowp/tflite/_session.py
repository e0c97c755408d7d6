"""The session: a graph for each shape of the inputs, and a model for each choice of tensors."""

from __future__ import annotations

import threading
from functools import lru_cache, partial
from typing import Any

import numpy as np

from lowp._graph.model import Model, Step
from lowp._graph.session import BaseSession
from lowp._operations import ModelLayer, Operations
from lowp.tflite._file import File, ModelSource, read
from lowp.tflite._operations import TfliteOperations
from lowp.tflite._ports import check_known, describe, integer_products, port
from lowp.tflite._translate import Translation, translate

_Shapes = tuple[tuple[int, ...], ...]
_FirstValues = dict[str, np.ndarray]  # of a model's variables, which are its last inputs and its last outputs
_MODELS_KEPT = 8


class Session(BaseSession):
    """A quantized .tflite model. Every tensor of codes has the bits that LiteRT's reference kernels give it.

    `path_or_bytes` is a file's path or its contents. `signature` chooses one of the model's signatures, and its names.
    Many threads may call `run` at once. Those of a stateful model take turns.
    """

    def __init__(self, path_or_bytes: ModelSource, *, signature: str | None = None) -> None:
        self._open(read(path_or_bytes, signature))

    @classmethod
    def _of(cls, file: File) -> Session:
        session = cls.__new__(cls)
        session._open(file)
        return session

    def _open(self, file: File) -> None:
        graph, is_outline = describe(file)
        super().__init__(
            inputs=[port(file, index, graph) for index in file.inputs],
            outputs=[port(file, index, graph) for index in file.outputs],
            names=dict.fromkeys([*graph.tensors, *graph.unknown]),
            lowp_nodes=integer_products(file, graph),
        )
        self._file = file
        self._needed, self._fixed = [declared.name for declared in file.free_inputs], file.fixed_inputs
        graphs = {} if is_outline else {tuple(declared.shape for declared in file.free_inputs): graph}
        self._model = lru_cache(_MODELS_KEPT)(partial(_build, file, graphs))
        self._turn = threading.RLock()

    def layers(self) -> list[ModelLayer]:
        """Each integer product and convolution, in order, as a prepared layer with the names of its tensors."""
        return self._operations().layers()

    def _operations(self) -> Operations:
        return TfliteOperations(self._file, self.lowp_nodes, self._names)

    def _arrays(self, feeds: dict[str, Any]) -> list[np.ndarray]:
        for name, shape in self._fixed.items():
            if name in feeds and (found := feeds[name].tolist()) != shape:
                raise ValueError(
                    f"feeds[{name!r}] must be the output shape that the file declares, {shape}, not {found}"
                )
        return self._require(self._needed, feeds)

    def _run(self, names: tuple[str, ...], feeds: dict[str, Any]) -> list[np.ndarray]:
        arrays = self._arrays(feeds)
        model, first_values = self._model(names, *[array.shape for array in arrays])
        if not first_values:
            return model.run(*arrays)
        with self._turn:
            variables = self._variables
            results = model.run(*arrays, *map(variables.get, first_values, first_values.values()))
            variables.update(zip(first_values, results[len(names) :], strict=True))
        return results[: len(names)]

    def _whole_model(self, feeds: dict[str, Any]) -> tuple[Model, list[str]] | None:
        model, first_values = self._model(self._output_names, *[feeds[name].shape for name in self._needed])
        return None if first_values else (model, self._needed)

    def _explain(self, names: tuple[str, ...], feeds: dict[str, Any]) -> list[Step]:
        arrays = self._arrays(feeds)
        model, first_values = self._model(names, *[array.shape for array in arrays])
        return model.explain(*arrays, *first_values.values())


def _build(
    file: File, graphs: dict[_Shapes, Translation], names: tuple[str, ...], *shapes: Any
) -> tuple[Model, _FirstValues]:
    try:
        graph = graphs.get(shapes) or translate(file, shapes)
    except ValueError as error:
        raise ValueError(f"feeds of the shapes {list(shapes)} do not suit this model: {error}") from error
    check_known(file, graph, names)
    inputs, states = [graph.tensors[declared.name] for declared in file.free_inputs], graph.states.values()
    outputs = [graph.tensors[name] for name in names]
    model = Model(inputs + [state.before for state in states], outputs + [state.after for state in states])
    return model, {name: state.first for name, state in graph.states.items()}
