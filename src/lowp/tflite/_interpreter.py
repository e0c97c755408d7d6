"""A stand-in for LiteRT's Python interface. Its names, arguments and kinds of error are LiteRT's."""

from __future__ import annotations

import enum
import operator
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from lowp._cpu.models import MAX_THREADS
from lowp._spec.checks import as_array, check_integer
from lowp.tflite._buffers import Buffers
from lowp.tflite._file import ModelSignature, read
from lowp.tflite._session import Session

_Details = dict[str, Any]


class OpResolverType(enum.Enum):
    """LiteRT's choices of kernels. lowp gives the reference kernels' codes for all of them."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


class Interpreter:
    """Runs a script written for `ai_edge_litert.interpreter.Interpreter` or `tf.lite.Interpreter`.

    Of LiteRT's `experimental_` keywords, only `experimental_preserve_all_tensors` has an effect.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        num_threads: int | None = None,
        **others: Any,
    ) -> None:
        if unknown := [name for name in others if not name.startswith("experimental_")]:
            raise TypeError(f"Interpreter has no argument called {unknown[0]!r}")
        source = model_content if model_path is None else model_path
        if source is None or (model_path is not None and model_content is not None):
            raise ValueError("pass either model_path or model_content")
        if num_threads is not None:
            num_threads = min(check_integer("num_threads", num_threads, (1, 2**31 - 1)), MAX_THREADS)
        try:
            self._file = read(source)
        except OSError as error:
            raise ValueError(f"model_path cannot be read: {error}") from error
        keeps_all = bool(others.get("experimental_preserve_all_tensors"))
        open_session = partial(Session._of, threads=num_threads)
        self._new_buffers = partial(Buffers, open_session=open_session, variables={}, keeps_all=keeps_all)
        self._main = self._new_buffers(self._file)
        self._graphs = {0: self._main}

    def _graph(self, number: int) -> Buffers:
        if number not in self._graphs:
            check_integer("subgraph_index", number, (0, self.num_subgraphs() - 1))
            self._graphs[number] = self._new_buffers(self._file.graph(number))
        return self._graphs[number]

    def allocate_tensors(self) -> None:
        """Prepares the model for its inputs' shapes. It raises `RuntimeError` if lowp cannot run it."""
        self._main.allocate()

    def resize_tensor_input(self, input_index: int, tensor_size: Sequence[int], strict: bool = False) -> None:
        """With `strict`, only the sizes that the file leaves open may change. Call `allocate_tensors` afterwards."""
        self._main.resize(input_index, tuple(map(operator.index, tensor_size)), strict=strict)

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        """Copies `value` into an input, or into the state of an LSTM or SVDF layer."""
        self._main.write(tensor_index, value)

    def invoke(self) -> None:
        """Runs the model once."""
        self._main.invoke()

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> np.ndarray:
        """A copy of any tensor."""
        graph = self._graph(subgraph_index) if subgraph_index else self._main
        return graph.array(tensor_index).copy()

    def tensor(self, tensor_index: int) -> Callable[[], np.ndarray]:
        """A function that gives the tensor itself, to be read or filled in place before the next `invoke`."""
        return partial(self._main.array, tensor_index)

    def reset_all_variables(self) -> None:
        """Clears the state of LSTM and SVDF layers. As in LiteRT, VAR_HANDLE's variables keep their values."""
        self._main.reset_variable_tensors()

    def get_input_details(self) -> list[_Details]:
        """Each input's `name`, `index`, `shape`, `dtype`, `quantization` and so on."""
        return list(map(self._main.details, self._file.inputs))

    def get_output_details(self) -> list[_Details]:
        """The same for each output."""
        return list(map(self._main.details, self._file.outputs))

    def get_tensor_details(self, subgraph_index: int = 0) -> list[_Details]:
        """The same for each tensor of the file."""
        graph = self._graph(subgraph_index)
        return list(map(graph.details, range(len(graph.file.tensors))))

    def num_subgraphs(self) -> int:
        """How many graphs the file has."""
        return self._file.graph_count

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        """The names of each signature's inputs and outputs, by its key."""
        signatures = sorted(self._file.named_signatures().items())
        return {key: {"inputs": sorted(each.inputs), "outputs": sorted(each.outputs)} for key, each in signatures}

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        """A function from a signature's inputs, as keywords, to a dict of its outputs. An only one needs no key."""
        signatures = self._file.named_signatures()
        key = next(iter(signatures)) if signature_key is None and len(signatures) == 1 else signature_key
        if key is None or key not in signatures:
            raise ValueError(f"signature_key must be one of the model's, {list(signatures)}, not {signature_key!r}")
        return SignatureRunner(self._graph(signatures[key].graph), signatures[key])

    def _get_ops_details(self) -> list[_Details]:
        """Private in LiteRT too, but scripts have no other way to list a model's operators."""
        return [
            {
                "index": index,
                "op_name": each.kind.removeprefix("custom operator ").strip("'"),
                "inputs": np.array(each.inputs, np.int32),
                "outputs": np.array(each.outputs, np.int32),
            }
            for index, each in enumerate(self._file.operators)
        ]


class SignatureRunner:
    """Its inputs may have any shapes that suit the model."""

    def __init__(self, graph: Buffers, signature: ModelSignature) -> None:
        self._graph, self._signature = graph, signature

    def __call__(self, /, **inputs: Any) -> dict[str, np.ndarray]:
        graph, indices = self._graph, self._signature.inputs
        if inputs.keys() != indices.keys():
            raise ValueError(f"this signature needs the inputs {list(indices)}, not {list(inputs)}")
        arrays = {indices[name]: as_array(name, value) for name, value in inputs.items()}
        for index, array in arrays.items():
            graph.resize(index, array.shape)
        graph.allocate()
        for index, array in arrays.items():
            graph.write(index, array)
        graph.invoke()
        return {name: graph.array(index).copy() for name, index in self._signature.outputs.items()}

    def get_input_details(self) -> dict[str, _Details]:
        return {name: self._graph.details(index) for name, index in self._signature.inputs.items()}

    def get_output_details(self) -> dict[str, _Details]:
        return {name: self._graph.details(index) for name, index in self._signature.outputs.items()}
