"""What a session says of its model before any run."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from lowp._graph.primitives import FLOAT32
from lowp._graph.session import Port
from lowp.tflite import _products
from lowp.tflite._file import File
from lowp.tflite._translate import Translation, translate


def describe(file: File) -> tuple[Translation, bool]:
    """The graph for the shapes that the file declares, and whether it is only an outline."""
    shapes = [declared.shape for declared in file.free_inputs]
    try:
        return translate(file, shapes), False
    except ValueError:
        if not _has_free_lengths(file):
            raise
        return translate(file, shapes, as_outline=True), True


def _has_free_lengths(file: File) -> bool:
    """Whether a size other than a batch's may vary. It is declared as 1, which is too small for many windows."""
    signatures = [file.signatures[index] for index in file.inputs]
    return any(None in signature[1:] or signature == [None] for signature in signatures)


def port(file: File, index: int, graph: Translation) -> Port:
    declared, signature = file.tensors[index], file.signatures[index]
    if declared.dtype is None:
        return Port(declared.name, [*signature], f"tensor({declared.type})", None)
    shape: list[int | None] = [int(size) for size in graph.tensors.get(declared.name, declared).shape]
    if len(signature) == len(shape):
        shape = [None if wanted is None else size for size, wanted in zip(shape, signature, strict=True)]
    plain = Port.of(declared.name, shape, declared.dtype)
    coding = declared.coding
    return plain.coded(coding.scale, coding.zero_point) if coding and np.any(coding.scale) else plain  # 0 means none


def integer_products(file: File, graph: Translation) -> list[str]:
    """Those whose weights are codes, each by the name of its output."""
    products = [
        each for each in file.operators if each.kind in _products.TRANSLATORS and each.inputs[1:] and each.outputs
    ]
    names = [file.tensors[each.outputs[0]].name for each in products if file.tensors[each.inputs[1]].dtype != FLOAT32]
    return [name for name in names if name not in graph.unknown]


def check_known(file: File, graph: Translation, names: Iterable[str]) -> None:
    for name in names:
        if operator := graph.unknown.get(name):
            inputs = [file.tensors[index] for index in operator.inputs if index >= 0]
            available = [d.name for d in inputs if d.value is None and d.name in graph.tensors]
            raise ValueError(
                f"{name!r} depends on the {operator.kind}, which lowp cannot run. "
                f"Ask by name for tensors that do not, such as that operator's inputs, {available}"
            )
