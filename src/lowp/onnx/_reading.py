"""Reading a model so that each weight is in memory once.

`onnx.load` holds a weight three times: in the file's bytes, in the message, and in the array made from it. Here the
large initializers go straight from the file into arrays of their own, and protobuf parses what is left.
"""

from __future__ import annotations

import io
import os
import reprlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]

from lowp.onnx._external import ExternalData
from lowp.onnx._inlining import inline_functions
from lowp.onnx._node import walk
from lowp.onnx._tensors import to_array

ModelSource = str | os.PathLike | bytes | onnx.ModelProto

# Protobuf's wire types, which are the low three bits of a field's key.
_VARINT = 0
_DELIMITED = 2
_FIXED_SIZES = {1: 8, 5: 4}  # in bytes
_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER << 3 | _DELIMITED
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER << 3 | _DELIMITED
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER << 3 | _DELIMITED
_UNCOPIED = ("graph", "initializer", "training_info", "value_info")
_LARGE_BYTES = 4096
_MOST_VARINT_BYTES = 10


class ModelContents(NamedTuple):
    """It shares nothing with the caller's model, which may go on to change."""

    model: onnx.ModelProto  # without its main graph's initializers, and with its own functions written out in place
    initializers: dict[str, np.ndarray]


def read_model(source: ModelSource, external_files: list[str] | None = None) -> ModelContents:
    """It adds to `external_files` those that it reads."""
    if not isinstance(source, ModelSource):
        raise TypeError(f"path_or_model must be a path, bytes or an onnx.ModelProto, not {reprlib.repr(source)}")
    described = repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else f"the {type(source).__name__}"
    try:
        if isinstance(source, onnx.ModelProto):
            model, initializers = _copy(source, ExternalData(None))
        elif isinstance(source, bytes):
            model, initializers = _parse(io.BytesIO(source), ExternalData(None))
        else:
            path = os.fsdecode(source)
            files = ExternalData(path)
            model, initializers = _open(path, files)
            if external_files is not None:
                external_files += files.locations
    except DecodeError as error:
        raise ValueError(f"path_or_model must be an ONNX model, but {described} is damaged or not one") from error
    if not model.graph.output:
        raise ValueError(f"path_or_model must be an ONNX model, but {described} holds no graph with an output")
    if model.functions:
        inline_functions(model)
    return ModelContents(model, initializers)


def _copy(source: onnx.ModelProto, files: ExternalData) -> ModelContents:
    kept = {field.name: value for field, value in source.graph.ListFields() if field.name not in _UNCOPIED}
    others = {field.name: value for field, value in source.ListFields() if field.name not in _UNCOPIED}
    model = onnx.ModelProto(**others, graph=onnx.GraphProto(**kept))
    _embed_external_data(model, files)
    return ModelContents(
        model, {tensor.name: to_array(tensor.name, tensor, files) for tensor in source.graph.initializer}
    )


def _open(path: str, files: ExternalData) -> ModelContents:
    file_format = onnx.serialization.registry.get_format_from_file_extension(os.path.splitext(path)[1])
    if file_format not in (None, "protobuf"):
        return _copy(onnx.load(path, load_external_data=False), files)
    with open(path, "rb") as file:
        return _parse(file if file.seekable() else io.BytesIO(file.read()), files)


def _parse(file: BinaryIO, files: ExternalData) -> ModelContents:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    model_bytes = bytearray()
    graph_bytes = bytearray()
    initializers = {}
    for graph_end in _fields(file, size, _GRAPH, model_bytes):
        for tensor_end in _fields(file, graph_end, _INITIALIZER, graph_bytes):
            tensor, raw = _read_tensor(file, tensor_end)
            initializers[tensor.name] = to_array(tensor.name, tensor, files, raw)
    model = onnx.ModelProto.FromString(bytes(model_bytes))
    model.graph.MergeFromString(bytes(graph_bytes))
    if b"location" in model_bytes or b"location" in graph_bytes:  # which is far quicker than a walk over the nodes
        _embed_external_data(model, files)
    return ModelContents(model, initializers)


def _read_tensor(file: BinaryIO, end: int) -> tuple[onnx.TensorProto, np.ndarray | None]:
    """A tensor, and its `raw_data` if it is large, which the tensor itself then lacks."""
    if (size := end - file.tell()) < _LARGE_BYTES:
        return onnx.TensorProto.FromString(file.read(size)), None
    header, raw = bytearray(), None
    for raw_end in _fields(file, end, _RAW_DATA, header):
        raw = np.empty(raw_end - file.tell(), np.uint8)  # NumPy asks for huge pages, so this fills sooner than bytes
        if file.readinto(raw) < len(raw):  # type: ignore[attr-defined]
            raise DecodeError("the file was cut short while it was read")
    return onnx.TensorProto.FromString(bytes(header)), raw


def _embed_external_data(model: onnx.ModelProto, files: ExternalData) -> None:
    for tensor in _inner_tensors(model):
        if tensor.data_location == tensor.EXTERNAL:
            tensor.CopyFrom(onnx.numpy_helper.from_array(to_array(tensor.name, tensor, files), tensor.name))


def _inner_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """All but the main graph's dense initializers."""
    attributes = [a for body in (model.graph, *model.functions) for node in walk(body.node) for a in node.attribute]
    attributes += [default for function in model.functions for default in function.attribute_proto]
    sparse = list(model.graph.sparse_initializer)
    for attribute in attributes:
        kind = attribute.type
        if kind == attribute.TENSOR:
            yield attribute.t
        elif kind == attribute.SPARSE_TENSOR:
            sparse.append(attribute.sparse_tensor)
        elif kind == attribute.GRAPH:
            yield from attribute.g.initializer
            sparse += attribute.g.sparse_initializer
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)


def _fields(file: BinaryIO, end: int, wanted: int, others: bytearray) -> Iterator[int]:
    """Where each field with the key `wanted` ends, for the caller to read up to. The rest are added to `others`."""
    start = file.tell()
    while start < end:
        head = file.read(2 * _MOST_VARINT_BYTES)
        key, length = _varint(head, 0)
        if key & 7 in _FIXED_SIZES:
            size = _FIXED_SIZES[key & 7]
        elif key & 7 in (_VARINT, _DELIMITED):
            number, length = _varint(head, length)
            size = number if key & 7 == _DELIMITED else 0
        else:
            raise DecodeError(f"the field at byte {start} has no known wire type")
        stop = start + length + size
        if stop > end:
            raise DecodeError(f"the field at byte {start} is cut short")
        if key == wanted:
            file.seek(start + length)
            yield stop
        else:
            file.seek(start)
            others += file.read(stop - start)
        start = stop


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """The number at `start`, and where it ends."""
    value = 0
    for index, byte in enumerate(data[start : start + _MOST_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise DecodeError("a number is cut short or too long")
