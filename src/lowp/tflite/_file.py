"""One graph of a .tflite file, as plain data. Each call into the schema is slow, so few fields are read."""

from __future__ import annotations

import copy
import math
import os
import reprlib
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tflite
from flatbuffers.number_types import Int32Flags

from lowp._graph.tensor import Coding
from lowp._spec.symbols import larger

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview"

# What following a wrong offset, or using a wrong field, can raise. The schema package verifies nothing.
DAMAGE = (ValueError, TypeError, LookupError, ArithmeticError, struct.error)
MAX_RANK = 8
MAX_ELEMENTS = 2**30


def _names(enum: type) -> dict[int, str]:
    return {number: name for name, number in vars(enum).items() if not name.startswith("_")}


_OPERATORS, _TYPES = _names(tflite.BuiltinOperator), _names(tflite.TensorType)
_CODED = ("int4", "int8", "uint8", "int16")
_DTYPES = {name: np.dtype(name) for name in ("bool", "int8", "uint8", "int16", "int32", "int64", "float32")}
_DTYPES["int4"] = _DTYPES["int8"]
_DTYPES["resource"] = _DTYPES["int32"]  # a variable's handle is its number
_ITEMS_PER_BYTE = 4  # the most that reading a file may give; see `File._spend`
_BUILTIN_CODE = 10  # its place in the vtable of an OperatorCode
_EMPTY_TABLE = struct.pack("<HHi", 4, 4, 4), 4  # every field of it has its default


class Declared(NamedTuple):
    """What the file says of a tensor."""

    name: str
    shape: tuple[int, ...]
    type: str
    dtype: np.dtype | None  # None for a type that lowp lacks
    coding: Coding | None
    value: np.ndarray | None
    is_variable: bool = False  # it keeps its value from run to run, and a recurrent operator writes to it


class ModelSignature(NamedTuple):
    """A named way to call the model. It has its own names for its graph's inputs and outputs."""

    graph: int
    inputs: dict[str, int]
    outputs: dict[str, int]


class FileOperator(NamedTuple):
    kind: str
    inputs: list[int]  # -1 for one that is left out
    outputs: list[int]
    table: Any

    @property
    def is_custom(self) -> bool:
        return self.kind.startswith("custom operator")

    @property
    def has_options(self) -> bool:
        return self.table.BuiltinOptionsType() != tflite.BuiltinOptions.NONE

    def options(self, name: str) -> Any:
        """The options, as the schema's class called `name`."""
        options = getattr(tflite, name)()
        found = self.table.BuiltinOptionsType() == getattr(tflite.BuiltinOptions, name) and self.table.BuiltinOptions()
        options.Init(*((found.Bytes, found.Pos) if found else _EMPTY_TABLE))
        return options


def check_shape(name: str, shape: Sequence[Any]) -> None:
    # An empty tensor's other sizes count too: they size loops and tables.
    if len(shape) > MAX_RANK or any(n < 0 for n in shape) or math.prod(larger(n, 1) for n in shape) > MAX_ELEMENTS:
        raise ValueError(
            f"{name} has the shape {reprlib.repr(tuple(shape))}, but a tensor may have at most "
            f"{MAX_RANK} axes and {MAX_ELEMENTS} elements, and no negative size"
        )


def read(source: ModelSource, signature: str | None = None) -> File:
    """The first graph, or that of a signature."""
    if isinstance(source, bytes | bytearray | memoryview):
        data, name = bytes(source), "path_or_bytes"
    elif isinstance(source, str | os.PathLike):
        data, name = Path(source).read_bytes(), repr(os.fspath(source))
    else:
        raise TypeError(f"path_or_bytes must be a path or a .tflite file's bytes, not a {type(source).__name__}")
    if data[4:8] != b"TFL3":
        raise ValueError(f"{name} is not a .tflite model: its bytes 4 to 7 are {data[4:8]!r}, not b'TFL3'")
    try:
        file = File(data)
        if not file.outputs:
            raise ValueError("it has no output")
        if signature is None:
            return file
        if signature in (signatures := file.named_signatures()):
            return File(data, signatures[signature].graph, signatures[signature])
    except DAMAGE as error:
        raise ValueError(f"{name} is a damaged .tflite model; download or convert it again: {error}") from error
    raise ValueError(f"signature must be None or one that the model has, {list(signatures)}, not {signature!r}")


def vector(found: Any) -> np.ndarray:
    """The schema package gives 0 for a vector that is absent."""
    return found if isinstance(found, np.ndarray) else np.empty(0, np.int32)


class File:
    """The graph numbered `number`. Constants are views of `data`. A `signature` renames the inputs and outputs."""

    def __init__(self, data: bytes, number: int = 0, signature: ModelSignature | None = None) -> None:
        self.data = data
        self.number = number
        self._model = tflite.Model.GetRootAs(data)
        self._allowance = _ITEMS_PER_BYTE * len(data)
        self.graph_count = self._model.SubgraphsLength()
        if self._model.Version() != 3 or not self.graph_count:
            raise ValueError(f"it needs schema version 3 and a graph, but has version {self._model.Version()}")
        if not 0 <= number < self.graph_count:
            raise ValueError(f"it refers to graph {number}, but has {self.graph_count}")
        self._table = graph = self._model.Subgraphs(number)
        self._graphs = {number: self}
        self._buffer_count = self._model.BuffersLength()
        self._taken_names: set[str] = set()
        renamed = [*signature.inputs.items(), *signature.outputs.items()] if signature else []
        self._signature_names: dict[int, str] = {}
        for name, index in renamed:
            self._signature_names.setdefault(index, self._unique(name, index))
        self.tensors = [self._tensor(graph.Tensors(i), i) for i in range(graph.TensorsLength())]
        self.inputs = self._indices(graph.InputsAsNumpy())
        self.outputs = self._indices(graph.OutputsAsNumpy())
        if signature:
            self.outputs = self._indices(np.array([*signature.outputs.values()], np.int64))
        if len(set(self.inputs)) < len(self.inputs):
            raise ValueError("it lists an input twice")
        kinds = {i: self._kind(self._model.OperatorCodes(i)) for i in range(self._model.OperatorCodesLength())}
        self.operators = [self._operator(graph.Operators(i), kinds) for i in range(graph.OperatorsLength())]
        self.signatures = {i: self.open_shape(i) for i in (*self.inputs, *self.outputs)}
        self.fixed_inputs: dict[str, list[int]] = {}
        self._fix_output_shapes()
        self._read_wide_codings()

    @property
    def free_inputs(self) -> list[Declared]:
        """Those that each run is given."""
        inputs = [self.tensors[index] for index in self.inputs]
        return [
            declared for declared in inputs if declared.name not in self.fixed_inputs and declared.dtype is not None
        ]

    def graph(self, number: int) -> File:
        """Another graph of the same file."""
        if number not in self._graphs:
            other = File(self.data, number)
            # The graph that was read first pays for the others, so that the allowance bounds the whole file.
            spent = _ITEMS_PER_BYTE * len(self.data) - other._allowance
            next(iter(self._graphs.values()))._spend(spent + len(other.tensors))
            other._graphs = self._graphs
            self._graphs[number] = other
        return self._graphs[number]

    def resized(self, shapes: Mapping[int, tuple[int, ...]]) -> File:
        """A copy of the file, as if it declared these shapes for its inputs, by index."""
        other = copy.copy(self)
        other.tensors = [d._replace(shape=shapes[i]) if i in shapes else d for i, d in enumerate(self.tensors)]
        other.signatures = self.signatures | {index: list(shape) for index, shape in shapes.items()}
        return other

    def named_signatures(self) -> dict[str, ModelSignature]:
        def tensors(entry: Any, count: int) -> dict[str, int]:
            self._spend(count)
            return {self._text(entry(i).Name()): entry(i).TensorIndex() for i in range(count)}

        tables = [self._model.SignatureDefs(i) for i in range(self._model.SignatureDefsLength())]
        return {
            self._text(table.SignatureKey()): ModelSignature(
                table.SubgraphIndex(),
                tensors(table.Inputs, table.InputsLength()),
                tensors(table.Outputs, table.OutputsLength()),
            )
            for table in tables
        }

    def tensor_table(self, index: int) -> Any:
        """The schema's own record, for the fields that `Declared` lacks."""
        return self._table.Tensors(index)

    def open_shape(self, index: int) -> list[int | None]:
        """A tensor's shape, with None for each size that may vary."""
        shape = self.tensors[index].shape
        signature = vector(self.tensor_table(index).ShapeSignatureAsNumpy())
        if len(signature) != len(shape):
            return list(shape)
        return [None if wanted < 0 else size for size, wanted in zip(shape, signature, strict=True)]

    def intermediates(self, operator: FileOperator) -> list[Declared]:
        """Tensors that only carry the scales of an operator's inner results."""
        indices = vector(operator.table.IntermediatesAsNumpy())[:16].tolist()
        return [self.tensors[index] for index in indices]

    def _fix_output_shapes(self) -> None:
        """A layer cut from a model may have its output shape as an input. That takes the one value that it declares."""
        fed = set(self.inputs)
        for kind, inputs, outputs, _ in self.operators:
            if kind == "TRANSPOSE_CONV" and inputs and outputs and inputs[0] in fed:
                shape = np.array(self.tensors[outputs[0]].shape, np.int32)
                self.tensors[inputs[0]] = self.tensors[inputs[0]]._replace(value=shape)
                self.fixed_inputs[self.tensors[inputs[0]].name] = shape.tolist()

    def _read_wide_codings(self) -> None:
        """int32 holds codes only beside a QUANTIZE. A bias's scales are unused, and are often declared wrongly."""
        for operator in self.operators:
            for index in operator.inputs + operator.outputs if operator.kind == "QUANTIZE" else []:
                declared = self.tensors[index]
                if index >= 0 and declared.type == "int32" and (table := self.tensor_table(index).Quantization()):
                    self.tensors[index] = declared._replace(coding=self._coding(table, declared.name, declared.shape))

    def _spend(self, items: int) -> None:
        """Entries may share what they point to, so a small file could otherwise take any time to read."""
        self._allowance -= items
        if self._allowance < 0:
            raise ValueError("its entries hold far more than its size")

    def _indices(self, found: Any, lowest: int = 0) -> list[int]:
        self._spend(len(vector(found)))
        indices = vector(found).tolist()
        if not all(lowest <= index < len(self.tensors) for index in indices):
            raise ValueError(f"it refers to the tensors {reprlib.repr(indices)}, but has {len(self.tensors)}")
        return indices

    def _text(self, found: bytes | None) -> str:
        self._spend(len(found or b""))
        return (found or b"").decode(errors="replace")

    def _kind(self, code: Any) -> str:
        # Either field may be left at 0. The schema package's own `BuiltinCode` gives the old one for every early code.
        number = max(code._tab.GetSlot(_BUILTIN_CODE, 0, Int32Flags), code.DeprecatedBuiltinCode())
        kind = _OPERATORS.get(number, f"builtin operator {number}")
        return f"custom operator {self._text(code.CustomCode())!r}" if kind == "CUSTOM" else kind

    def _operator(self, table: Any, kinds: dict[int, str]) -> FileOperator:
        inputs = self._indices(table.InputsAsNumpy(), -1)
        outputs = self._indices(table.OutputsAsNumpy())
        if (code := table.OpcodeIndex()) not in kinds:
            raise ValueError(f"it refers to operator code {code}, but has {len(kinds)}")
        return FileOperator(kinds[code], inputs, outputs, table)

    def _unique(self, name: str, index: int) -> str:
        while not name or name in self._taken_names:
            name += f"#{index}"
        self._taken_names.add(name)
        return name

    def _tensor(self, table: Any, index: int) -> Declared:
        name = self._signature_names.get(index) or self._unique(self._text(table.Name()), index)
        shape = tuple(vector(table.ShapeAsNumpy())[: MAX_RANK + 1].tolist())
        check_shape(repr(name), shape)
        type_name = _TYPES.get(table.Type(), "unknown").lower()
        quantization = table.Quantization() if type_name in _CODED else None
        if quantization and quantization.DetailsType():
            type_name = f"{type_name} in blocks"
        stored = self._buffer(table.Buffer())
        if stored.size and table.Sparsity():
            type_name = f"sparse {type_name}"
        if stored.size and type_name == "float16":  # weights, which only DEQUANTIZE reads
            return Declared(name, shape, type_name, _DTYPES["float32"], None, self._halves(stored, shape))
        if type_name not in _DTYPES:
            return Declared(name, shape, type_name, None, None, None)
        coding = quantization and self._coding(quantization, name, shape)
        if table.IsVariable():
            return Declared(name, shape, type_name, _DTYPES[type_name], coding, None, is_variable=True)
        has_value = (stored.size or 0 in shape) and type_name != "resource"
        value = self._value(stored, name, shape, type_name) if has_value else None
        return Declared(name, shape, type_name, _DTYPES[type_name], coding, value)

    def _buffer(self, index: int) -> np.ndarray:
        if not index:
            return vector(None)
        if index >= self._buffer_count:
            raise ValueError(f"it refers to buffer {index}, but has {self._buffer_count}")
        buffer = self._model.Buffers(index)
        inline = vector(buffer.DataAsNumpy())
        if inline.size or (offset := buffer.Offset()) <= 1:
            return inline
        return np.frombuffer(self.data, np.uint8, buffer.Size(), offset)

    def _halves(self, stored: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        self._spend(stored.size // 16)
        return np.frombuffer(stored, np.float16, math.prod(shape)).astype(np.float32).reshape(shape)

    def _value(self, stored: np.ndarray, name: str, shape: tuple[int, ...], type_name: str) -> np.ndarray:
        count, dtype = math.prod(shape), _DTYPES[type_name]
        needed = (count + 1) // 2 if type_name == "int4" else count * dtype.itemsize
        if stored.size < needed:
            raise ValueError(f"{name!r}, of {type_name} {shape}, needs {needed} bytes but has {stored.size}")
        stored = stored.view(np.uint8)[:needed]
        if type_name == "int4":
            self._spend(needed // 16)  # tied weights are unpacked once for each user
            pairs = stored.view(np.int8)
            return np.stack([pairs << 4 >> 4, pairs >> 4], 1).ravel()[:count].reshape(shape)
        values = stored != 0 if type_name == "bool" else np.require(stored.view(dtype), requirements="A")
        return values.reshape(shape)

    def _coding(self, table: Any, name: str, shape: tuple[int, ...]) -> Coding | None:
        scales, zero_points = vector(table.ScaleAsNumpy()), vector(table.ZeroPointAsNumpy())
        if not scales.size:
            return None
        if len(zero_points) not in (1, len(scales)):
            raise ValueError(f"{name!r} has {len(scales)} scales, but {len(zero_points)} zero points")
        if len(scales) == 1:
            return Coding(scales[0], int(zero_points[0]))
        axis = table.QuantizedDimension()
        if not 0 <= axis < len(shape) or shape[axis] != len(scales):
            raise ValueError(f"{name!r} has {len(scales)} scales along axis {axis} of the shape {shape}")
        return Coding(scales, np.broadcast_to(zero_points, scales.shape), axis)
