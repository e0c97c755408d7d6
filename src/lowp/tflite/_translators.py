"""The table of operators that compute on tensors, and the checks that they share."""

from __future__ import annotations

from lowp._graph.primitives import FLOAT32, INT8
from lowp._graph.tensor import Tensor
from lowp.tflite import (
    _activations,
    _arithmetic,
    _detection,
    _float_products,
    _floats,
    _indexing,
    _lstm,
    _movement,
    _products,
    _reductions,
    _resize,
    _softmax,
    _svdf,
)
from lowp.tflite._file import Declared, check_shape
from lowp.tflite._node import CODES, TfliteNode, Unsupported

_MODULES = _activations, _arithmetic, _detection, _indexing, _lstm, _movement, _products, _reductions, _resize
TRANSLATORS = {kind: each for module in (*_MODULES, _softmax, _svdf) for kind, each in module.TRANSLATORS.items()}
FLOAT_TRANSLATORS = _floats.TRANSLATORS | _float_products.TRANSLATORS  # these come first, for an input of floats
KINDS = TRANSLATORS.keys() | FLOAT_TRANSLATORS.keys()
# The inputs that an operator overwrites. Its translator gives their new values after its outputs.
STATE_INPUTS = _lstm.STATE_INPUTS | _svdf.STATE_INPUTS
# The inputs whose codes an operator copies, for those that LiteRT refuses if the output has another coding.
_COPIED_INPUTS = {
    **dict.fromkeys(("BATCH_TO_SPACE_ND", "EXPAND_DIMS", "MIRROR_PAD", "SPACE_TO_BATCH_ND", "UNPACK"), slice(1)),
    **dict.fromkeys(("REDUCE_MAX", "REDUCE_MIN"), slice(1)),
    **dict.fromkeys(("CONCATENATION", "PACK"), slice(None)),
    **dict.fromkeys(("PAD", "PADV2"), slice(2, 3)),
}


def results(node: TfliteNode) -> list[Tensor]:
    x = _data_input(node)
    if x is not None and x.dtype == FLOAT32 and node.kind in FLOAT_TRANSLATORS:
        translator = FLOAT_TRANSLATORS[node.kind]
    elif node.kind in TRANSLATORS:
        translator = TRANSLATORS[node.kind]
    else:
        raise Unsupported(f"on {node.input(0).dtype}")
    _check_one_type(node)
    _check_one_coding(node)
    found = translator(node)
    return found if isinstance(found, list) else [found]


def _data_input(node: TfliteNode) -> Tensor | None:
    return node.optional(2 if node.kind == "TRANSPOSE_CONV" else 0)


def _check_one_type(node: TfliteNode) -> None:
    """Few operators may give codes of another type than they take."""
    x = _data_input(node)
    if x is None or node.kind in ("CAST", "QUANTIZE", "SOFTMAX"):
        return
    if x.dtype in CODES and node.dtype in CODES and x.dtype != node.dtype:
        raise Unsupported(f"from {x.dtype} to {node.dtype}")


def _check_one_coding(node: TfliteNode) -> None:
    if node.kind == "CONCATENATION" and node.dtype != INT8:  # uint8 is rescaled, and int16 is copied as it is
        return
    copied = [x for x in node.inputs[_COPIED_INPUTS.get(node.kind, slice(0))] if x is not None]
    codings = [*(x.coding for x in copied), *(declared.coding for declared in node.outputs)]
    terms = {(float(coding.scale), int(coding.zero_point)) for coding in codings if coding and coding.axis is None}
    if copied and len(terms) > 1:
        raise ValueError(f"its inputs and outputs must share one scale and zero point, but have {sorted(terms)}")


def as_declared(y: Tensor, declared: Declared) -> Tensor:
    check_shape("its output", y.shape)
    if y.dtype != declared.dtype:
        raise ValueError(f"its output must be {y.dtype}, not {declared.type}")
    per_channel = any(coding and coding.axis is not None for coding in (y.coding, declared.coding))
    if per_channel and y.shape != declared.shape:
        raise Unsupported("with a scale per channel")
    return y if not per_channel and y.coding == declared.coding else y.coded(declared.coding)
