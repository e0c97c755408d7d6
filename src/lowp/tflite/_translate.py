"""From a file's operators to lowp's graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from lowp._graph.primitives import INT8
from lowp._graph.tensor import Source, Tensor, constant, labelled, placeholder
from lowp.tflite import _activations, _arithmetic, _movement, _products, _reductions, _resize, _softmax
from lowp.tflite._file import DAMAGE, Declared, File, Operator, check_shape
from lowp.tflite._node import CODES, Node, Unsupported

TRANSLATORS = {
    kind: translator
    for module in (_activations, _arithmetic, _movement, _products, _reductions, _resize, _softmax)
    for kind, translator in module.TRANSLATORS.items()
}
# The inputs whose codes an operator copies, for those that LiteRT refuses if the output has another coding.
_COPIED_INPUTS = {
    **dict.fromkeys(("BATCH_TO_SPACE_ND", "EXPAND_DIMS", "MIRROR_PAD", "SPACE_TO_BATCH_ND", "UNPACK"), slice(1)),
    **dict.fromkeys(("REDUCE_MAX", "REDUCE_MIN"), slice(1)),
    **dict.fromkeys(("CONCATENATION", "PACK"), slice(None)),
    **dict.fromkeys(("PAD", "PADV2"), slice(2, 3)),
}


def translate(file: File, shapes: Sequence[tuple[int, ...]], *, as_outline: bool = False) -> dict[str, Tensor]:
    """Every tensor that has a value, by name, for inputs of these shapes.

    As in LiteRT, all other shapes follow from those of the inputs, whatever the file declares. An outline goes on
    past the operators that these shapes do not suit, so it describes the model but cannot run.
    """
    tensors = {d.name: constant(d.value, coding=d.coding) for d in file.tensors if d.value is not None}
    missing: Counter[str] = Counter()
    for declared, shape in zip(file.free_inputs, shapes, strict=True):
        if declared.dtype is None:
            missing[f"an input of {declared.type}"] += 1
        else:
            tensors[declared.name] = placeholder(declared.name, shape, declared.dtype, declared.coding)
    for operator in file.operators:
        outputs = [file.tensors[index] for index in operator.outputs]
        source = Source(outputs[0].name if outputs else "", operator.kind)
        try:
            with labelled(source), np.errstate(all="ignore"):
                tensors.update(_results(file, operator, tensors))
        except Unsupported as form:
            missing[f"{operator.kind} {form}".strip()] += 1
            tensors.update(_stand_ins(outputs))
        except DAMAGE as error:
            is_excused = missing or (as_outline and outputs)  # a stand-in or the shapes may be to blame
            if not is_excused:
                raise ValueError(f"the model's {operator.kind} {source.name!r} is not valid: {error}") from error
            tensors.update(_stand_ins(outputs))
    if missing:
        listed = ", ".join(f"{form} ({count} times)" if count > 1 else form for form, count in missing.items())
        raise ValueError(f"the model has operators that lowp.tflite does not support: {listed}. {_advice(file)}")
    if unset := [file.tensors[index].name for index in file.outputs if file.tensors[index].name not in tensors]:
        raise ValueError(f"the model is not valid: no operator computes its outputs {unset}")
    return tensors


def _advice(file: File) -> str:
    """Quantizing helps only a model whose products, or all of whose activations, are floats."""
    products = [operator for operator in file.operators if operator.kind in _products.TRANSLATORS]
    results = [file.tensors[index] for operator in products or file.operators for index in operator.outputs]
    in_floats = [declared.type.startswith("float") for declared in results]
    if any(in_floats) if products else all(in_floats):
        return (
            "Its activations are floats, and lowp runs quantized ones: use a full-integer copy of the model, "
            "or make one with a representative dataset"
        )
    return "Run this model on LiteRT; lowp's docs/tflite.md lists the operators and forms that lowp has"


def _stand_ins(outputs: list[Declared]) -> dict[str, Tensor]:
    """They let translation go on, so that one error names all that is missing."""
    return {d.name: placeholder(d.name, d.shape, d.dtype, d.coding) for d in outputs if d.dtype is not None}


def _results(file: File, operator: Operator, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    if operator.kind not in TRANSLATORS:
        raise Unsupported
    inputs = [None if index < 0 else file.tensors[index] for index in operator.inputs]
    outputs = [file.tensors[index] for index in operator.outputs]
    for declared in (*inputs, *outputs):
        if declared and declared.dtype is None:
            raise Unsupported(f"on {declared.type}")
    if packed := [declared.type for declared in outputs if declared.type == "int4"]:
        raise Unsupported(f"to {packed[0]}")
    if unset := [declared.name for declared in inputs if declared and declared.name not in tensors]:
        raise ValueError(f"nothing before it computes its inputs {unset}")
    if not outputs or any(declared.name in tensors and 0 not in declared.shape for declared in outputs):
        raise ValueError("it has no output, or one that has a value already")
    node = Node(operator, [tensors[d.name] if d else None for d in inputs], outputs)
    _check_one_type(node)
    _check_one_coding(node)
    found = TRANSLATORS[operator.kind](node)
    results = found if isinstance(found, list) else [found]
    if len(results) != len(outputs):
        raise ValueError(f"it must have {len(results)} outputs, not {len(outputs)}")
    return {declared.name: _as_declared(y, declared) for y, declared in zip(results, outputs, strict=True)}


def _check_one_type(node: Node) -> None:
    """Few operators may give codes of another type than they take."""
    x = node.optional(2 if node.kind == "TRANSPOSE_CONV" else 0)
    if x is None or node.kind in ("CAST", "QUANTIZE", "SOFTMAX"):
        return
    if x.dtype in CODES and node.dtype in CODES and x.dtype != node.dtype:
        raise Unsupported(f"from {x.dtype} to {node.dtype}")


def _check_one_coding(node: Node) -> None:
    if node.kind == "CONCATENATION" and node.dtype != INT8:  # uint8 is rescaled, and int16 is copied as it is
        return
    copied = [x for x in node.inputs[_COPIED_INPUTS.get(node.kind, slice(0))] if x is not None]
    codings = [*(x.coding for x in copied), *(declared.coding for declared in node.outputs)]
    terms = {(float(coding.scale), int(coding.zero_point)) for coding in codings if coding and coding.axis is None}
    if copied and len(terms) > 1:
        raise ValueError(f"its inputs and outputs must share one scale and zero point, but have {sorted(terms)}")


def _as_declared(y: Tensor, declared: Declared) -> Tensor:
    check_shape("its output", y.shape)
    if y.dtype != declared.dtype:
        raise ValueError(f"its output must be {y.dtype}, not {declared.type}")
    per_channel = any(coding and coding.axis is not None for coding in (y.coding, declared.coding))
    if per_channel and y.shape != declared.shape:
        raise Unsupported("with a scale per channel")
    return y if not per_channel and y.coding == declared.coding else y.coded(declared.coding)
