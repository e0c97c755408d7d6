"""The session: a graph for each shape of the inputs, and a model for each choice of tensors."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any

import numpy as np

from lowp._graph.model import Model, Step
from lowp._graph.session import BaseSession, Port
from lowp._graph.tensor import Tensor
from lowp._operations import ModelLayer, Operations
from lowp.tflite import _products
from lowp.tflite._file import File, ModelSource, read
from lowp.tflite._operations import TfliteOperations
from lowp.tflite._translate import translate

_Shapes = tuple[tuple[int, ...], ...]
_MODELS_KEPT = 8


class Session(BaseSession):
    """A quantized .tflite model. Every tensor has the bits that LiteRT's reference kernels give it.

    `path_or_bytes` is a file's path or its contents. Many threads may call `run` at once.
    """

    def __init__(self, path_or_bytes: ModelSource) -> None:
        file = read(path_or_bytes)
        shapes = tuple(declared.shape for declared in file.free_inputs)
        try:
            tensors = translate(file, shapes)
            graphs = {shapes: tensors}
        except ValueError:
            if not _has_free_lengths(file):
                raise
            tensors, graphs = translate(file, shapes, as_outline=True), {}
        products = [operator for operator in file.operators if operator.kind in _products.TRANSLATORS]
        super().__init__(
            inputs=[_port(file, index, tensors) for index in file.inputs],
            outputs=[_port(file, index, tensors) for index in file.outputs],
            names=dict.fromkeys(tensors),
            lowp_nodes=[file.tensors[operator.outputs[0]].name for operator in products],
        )
        self._file = file
        self._needed, self._fixed = [declared.name for declared in file.free_inputs], file.fixed_inputs
        self._model = lru_cache(_MODELS_KEPT)(partial(_build, file, graphs))

    def layers(self) -> list[ModelLayer]:
        """Each integer product and convolution, in order, as a prepared layer with the names of its tensors."""
        return self._operations().layers()

    def _operations(self) -> Operations:
        return TfliteOperations(self._file, self.lowp_nodes)

    def _arrays(self, feeds: dict[str, Any]) -> list[np.ndarray]:
        for name, shape in self._fixed.items():
            if name in feeds and (found := feeds[name].tolist()) != shape:
                raise ValueError(
                    f"feeds[{name!r}] must be the output shape that the file declares, {shape}, not {found}"
                )
        return self._require(self._needed, feeds)

    def _run(self, names: tuple[str, ...], feeds: dict[str, Any]) -> list[np.ndarray]:
        arrays = self._arrays(feeds)
        return self._model(names, *[array.shape for array in arrays]).run(*arrays)

    def _whole_model(self, feeds: dict[str, Any]) -> tuple[Model, list[str]]:
        return self._model(self._output_names, *[feeds[name].shape for name in self._needed]), self._needed

    def _explain(self, names: tuple[str, ...], feeds: dict[str, Any]) -> list[Step]:
        arrays = self._arrays(feeds)
        return self._model(names, *[array.shape for array in arrays]).explain(*arrays)


def _has_free_lengths(file: File) -> bool:
    """Whether a size other than a batch's may vary. It is declared as 1, which is too small for many windows."""
    signatures = [file.signatures[index] for index in file.inputs]
    return any(None in signature[1:] or signature == [None] for signature in signatures)


def _port(file: File, index: int, tensors: dict[str, Tensor]) -> Port:
    name, signature = file.tensors[index].name, file.signatures[index]
    shape = [int(size) for size in tensors[name].shape]
    if len(signature) != len(shape):
        return Port.of(name, shape, tensors[name].dtype)
    varying = [None if wanted is None else size for size, wanted in zip(shape, signature, strict=True)]
    return Port.of(name, varying, tensors[name].dtype)


def _build(file: File, graphs: dict[_Shapes, dict[str, Tensor]], names: tuple[str, ...], *shapes: Any) -> Model:
    try:
        tensors = graphs.get(shapes) or translate(file, shapes)
    except ValueError as error:
        raise ValueError(f"feeds of the shapes {list(shapes)} do not suit this model: {error}") from error
    return Model([tensors[declared.name] for declared in file.free_inputs], [tensors[name] for name in names])
