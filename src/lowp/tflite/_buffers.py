"""One graph of a file as LiteRT presents it: tensors that have indices, and are set and read in place."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from lowp._cache import Cache
from lowp._spec.checks import as_array, check_integer
from lowp.tflite._file import Declared, File, check_shape, vector
from lowp.tflite._session import Session
from lowp.tflite._state import blank, state_name
from lowp.tflite._translate import after_custom_operators, translate

_Shapes = tuple[tuple[int, ...], ...]
_SESSIONS_KEPT = 8
_SCALAR_TYPES = {"string": np.bytes_, "int4": np.int8, "resource": np.object_, "variant": np.object_}


class Buffers:
    """`variables` is the model's state, which all its graphs share. With `keeps_all`, a run keeps every tensor."""

    def __init__(
        self, file: File, open_session: Callable[[File], Session], variables: dict[str, np.ndarray], keeps_all: bool
    ) -> None:
        self.file, self._variables = file, variables
        self._session_for = partial(_session_for, file, open_session)
        self._sessions: Cache[_Shapes | None, Session] = Cache(_SESSIONS_KEPT)
        self._inner_shapes: Cache[_Shapes, dict[str, tuple[int, ...]]] = Cache(1)
        self._declared_shapes = tuple(file.tensors[index].shape for index in file.inputs)
        self._shapes = dict(zip(file.inputs, self._declared_shapes, strict=True))
        self._session: Session | None = None  # until the tensors are allocated
        self._feeds: dict[str, np.ndarray] = {}
        self._inputs: dict[int, np.ndarray] = {}  # the same arrays
        self._results: list[np.ndarray] = []
        unknown = after_custom_operators(file)
        computed = [index for operator in file.operators for index in operator.outputs]
        self._computed = {index for index in computed if file.tensors[index].name not in unknown}
        wanted = dict.fromkeys([*file.outputs, *sorted(self._computed)] if keeps_all else file.outputs)
        known = [index for index in wanted if file.tensors[index].name not in unknown]
        self._wanted = {index: place for place, index in enumerate(known)}  # with their places among the results
        self._names = None if known == file.outputs else [file.tensors[index].name for index in known]

    def declared(self, index: int) -> Declared:
        return self.file.tensors[check_integer("tensor_index", index, (0, len(self.file.tensors) - 1))]

    def resize(self, index: int, shape: tuple[int, ...], *, strict: bool = False) -> None:
        name = self.declared(index).name
        if index not in self._shapes:
            raise ValueError(f"input_index must be one of the inputs, {self.file.inputs}, not {index} ({name!r})")
        check_shape("tensor_size", shape)
        if strict and not _fits(shape, self.file.signatures[index]):
            raise RuntimeError(
                f"with strict=True, {name!r} must keep the shape {self.file.signatures[index]}, not {shape}"
            )
        if shape != self._shapes[index]:
            self._shapes[index], self._session = shape, None
            self._inputs, self._results = {}, []

    def allocate(self) -> None:
        """As in LiteRT, new shapes clear the state of LSTM and SVDF layers."""
        if self._session is not None:
            return
        shapes = tuple(self._shapes.values())
        is_open = all(_fits(shape, self.file.signatures[index]) for index, shape in self._shapes.items())
        key = None if is_open else shapes
        try:
            session = self._sessions.fetch(key, partial(self._session_for, key))
        except ValueError as error:
            raise RuntimeError(str(error)) from error
        session._runner.state = self._variables
        self.reset_variable_tensors()
        for index, shape in self._shapes.items():
            if (declared := self.file.tensors[index]).dtype is not None:
                self._inputs[index] = (
                    np.zeros(shape, declared.dtype) if declared.value is None else declared.value.copy()
                )
        self._feeds = {self.file.tensors[index].name: array for index, array in self._inputs.items()}
        self._session = session

    def reset_variable_tensors(self) -> None:
        for declared in self.file.tensors:
            if declared.is_variable:
                self._variables.pop(state_name(self.file, declared), None)

    def invoke(self) -> None:
        if self._session is None:
            raise RuntimeError("the tensors are not allocated; call allocate_tensors() first")
        try:
            self._results = self._session.run(self._names, self._feeds) if self._wanted else []
        except (ValueError, IndexError, OverflowError) as error:
            raise RuntimeError(str(error)) from error

    def write(self, index: int, value: Any) -> None:
        target = self._inputs.get(index)
        if target is None:
            if not self.declared(index).is_variable and index not in self._shapes:
                raise ValueError(
                    f"tensor_index must be an input, {self.file.inputs}, or a variable tensor, not {index}"
                )
            target = self.array(index)
        array = value if type(value) is np.ndarray else as_array("value", value)
        if array.dtype != target.dtype or array.shape != target.shape:
            raise ValueError(
                f"value must be {target.dtype} of shape {target.shape} for tensor {index}, not {array.dtype} of shape "
                f"{array.shape}; convert it, or call resize_tensor_input and allocate_tensors"
            )
        target[...] = array

    def array(self, index: int) -> np.ndarray:
        """Not a copy."""
        if index in self._inputs:
            return self._inputs[index]
        if self._results and index in self._wanted:
            return self._results[self._wanted[index]]
        declared = self.declared(index)
        if declared.value is not None:
            return declared.value.astype(_scalar_type(declared), copy=False)
        if self._session is None:
            raise ValueError("the tensors are not allocated; call allocate_tensors() first")
        if declared.is_variable:
            return self._variables.setdefault(state_name(self.file, declared), blank(declared))
        if index in self._computed and not self._results and self._wanted:  # nothing has run yet
            return np.zeros(self.shape(index), declared.dtype)
        if index in self._computed and self._variables:
            raise ValueError(
                f"{declared.name!r} is an inner tensor of a stateful model; pass experimental_preserve_all_tensors=True"
            )
        return self._session.run([declared.name], self._feeds)[0]

    def shape(self, index: int) -> tuple[int, ...]:
        declared, shapes = self.declared(index), tuple(self._shapes.values())
        if index in self._shapes:
            return self._shapes[index]
        # Some converters leave an output's shape out.
        if self._session is None or (declared.shape and shapes == self._declared_shapes):
            return declared.shape
        inner = self._inner_shapes.fetch(shapes, partial(_inner_shapes, self.file, shapes))
        return inner.get(declared.name, declared.shape)

    def details(self, index: int) -> dict[str, Any]:
        table, shape = self.file.tensor_table(index), np.array(self.shape(index), np.int32)
        signature, coding = vector(table.ShapeSignatureAsNumpy()), table.Quantization()
        scales = vector(coding and coding.ScaleAsNumpy()).astype(np.float32)
        zero_points = vector(coding and coding.ZeroPointAsNumpy())[: len(scales)].astype(np.int32)
        return {
            "name": (table.Name() or b"").decode(errors="replace"),
            "index": index,
            "shape": shape,
            "shape_signature": (signature if signature.size else shape).copy(),
            "dtype": _scalar_type(self.file.tensors[index]),
            "quantization": (scales.item(), zero_points.item()) if len(scales) == 1 else (0.0, 0),
            "quantization_parameters": {
                "scales": scales,
                "zero_points": zero_points,
                "quantized_dimension": coding.QuantizedDimension() if len(scales) else 0,
                "block_size": 0,
            },
            "sparsity_parameters": {},
        }


def _scalar_type(declared: Declared) -> type:
    return _SCALAR_TYPES.get(declared.type) or getattr(np, declared.type.replace("bool", "bool_"), np.object_)


def _fits(shape: tuple[int, ...], signature: list[int | None]) -> bool:
    return len(shape) == len(signature) and all(wanted in (None, n) for n, wanted in zip(shape, signature, strict=True))


def _resized(file: File, shapes: _Shapes) -> File:
    return file.resized(dict(zip(file.inputs, shapes, strict=True)))


def _session_for(file: File, open_session: Callable[[File], Session], shapes: _Shapes | None) -> Session:
    """LiteRT lets any input take any shape, whatever the file says. None stands for all that the file allows."""
    return open_session(file if shapes is None else _resized(file, shapes))


def _inner_shapes(file: File, shapes: _Shapes) -> dict[str, tuple[int, ...]]:
    free_shapes = [declared.shape for declared in _resized(file, shapes).free_inputs]
    tensors = translate(file, free_shapes, as_outline=True).tensors
    return {name: tuple(map(int, tensor.shape)) for name, tensor in tensors.items()}
