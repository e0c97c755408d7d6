"""A .tflite model's layers. Each is the same file, with its graph's lists rewritten to hold one operator."""

from __future__ import annotations

import struct
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tflite

from lowp._check import Part
from lowp._operations import Operation
from lowp.tflite._file import File, FileOperator, read

# Places in the vtables of the schema's Tensor, SubGraph and Model.
_SHAPE, _INPUTS, _OUTPUTS, _OPERATORS, _SIGNATURES = 4, 6, 8, 10, 18


def _replace_vector(data: bytearray, table: Any, slot: int, values: Sequence[int]) -> None:
    """A flatbuffer's offsets point forward, so the new vector goes at the end."""
    if offset := table._tab.Offset(slot):
        field = table._tab.Pos + offset
        data += bytes(-len(data) % 4)
        struct.pack_into("<I", data, field, len(data) - field)
        data += struct.pack(f"<I{len(values)}i", len(values), *values)


def _cut(content: bytes, file: File, operator: FileOperator, feeds: Mapping[str, np.ndarray]) -> bytes:
    data, model = bytearray(content), tflite.Model.GetRootAs(content)
    graph = model.Subgraphs(0)
    inputs = [index for index in dict.fromkeys(operator.inputs) if index >= 0 and file.tensors[index].name in feeds]
    for index in inputs:
        _replace_vector(data, graph.Tensors(index), _SHAPE, feeds[file.tensors[index].name].shape)
    _replace_vector(data, graph, _INPUTS, inputs)
    _replace_vector(data, graph, _OUTPUTS, operator.outputs)
    _replace_vector(data, model, _SIGNATURES, [])
    first = graph._tab.Vector(graph._tab.Offset(_OPERATORS))
    struct.pack_into("<II", data, first - 4, 1, operator.table._tab.Pos - first)  # the length, and the one entry
    return bytes(data)


def cutter(path: Path) -> Callable[[Operation, Mapping[str, np.ndarray]], bytes]:
    """Makes a model of any one operator, for such inputs."""
    content = path.read_bytes()
    file = read(content)
    by_name = {file.tensors[operator.outputs[0]].name: operator for operator in file.operators if operator.outputs}
    return lambda operation, feeds: _cut(content, file, by_name[operation.name], feeds)


def parts(path: Path, names: Collection[str]) -> Iterator[Part]:
    """The operators whose outputs have these names."""
    content = path.read_bytes()
    file = read(content)
    for operator in file.operators:
        if operator.outputs and (name := file.tensors[operator.outputs[0]].name) in names:
            sources = [file.tensors[index] for index in dict.fromkeys(operator.inputs) if index >= 0]
            inputs = [source.name for source in sources if source.value is None or source.name in file.fixed_inputs]
            yield Part(name, operator.kind, inputs, partial(_cut, content, file, operator))
