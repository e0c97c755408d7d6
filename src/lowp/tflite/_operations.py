"""The operators of a .tflite file. Each product has the stage of LiteRT's reference kernel."""

from __future__ import annotations

import inspect
import itertools
import re
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import numpy as np
import tflite

from lowp._operations import NoArithmetic, Operation, Operations, Values, roles
from lowp._operations.arithmetic import Arithmetic, Spread
from lowp._spec.checks import EIGHT_BIT
from lowp._spec.stages import FixedPoint, FloatScale
from lowp.tflite._file import Declared, File, FileOperator, _names, vector
from lowp.tflite._node import CODES, code_range, coding_of, fused_activation, scale_of
from lowp.tflite._products import _FAR_OUT
from lowp.tflite._windows import window_of

# For each product: its options, the axes of its weights, and the roles of its inputs.
_USUAL = ("input", "weights", "bias")
_PRODUCTS = {
    "BATCH_MATMUL": ("BatchMatMulOptions", None, _USUAL),
    "CONV_2D": ("Conv2DOptions", "OHWI", _USUAL),
    "DEPTHWISE_CONV_2D": ("DepthwiseConv2DOptions", "1HWO", _USUAL),
    "FULLY_CONNECTED": ("FullyConnectedOptions", "OI", _USUAL),
    "TRANSPOSE_CONV": ("TransposeConvOptions", "OHWI", ("output_shape", "weights", "input", "bias")),
}
_OPTIONS = _names(tflite.BuiltinOptions)
_CHOICES = {"Padding": _names(tflite.Padding), "FusedActivationFunction": _names(tflite.ActivationFunctionType)}


def _options(operator: FileOperator) -> dict[str, Any]:
    """Each field, under its name in the schema."""
    kind = _OPTIONS.get(operator.table.BuiltinOptionsType(), "")
    if not hasattr(tflite, kind):
        return {}
    options, found = operator.options(kind), {}
    for name, getter in vars(type(options)).items():
        if inspect.isfunction(getter) and getter.__code__.co_argcount == 1 and not name.endswith(("Length", "IsNone")):
            value: Any = vector(getter(options)) if name.endswith("AsNumpy") else getter(options)
            field = re.sub("(?<!^)(?=[A-Z])", "_", name.removesuffix("AsNumpy")).lower()
            found[field] = _CHOICES[name].get(value, value) if name in _CHOICES else value
    return found


def _rows(depth: int, x: np.ndarray) -> np.ndarray:
    return x.reshape(-1, depth)


def _codes(y: Declared, activation: str) -> dict[str, Any]:
    """A stage's keywords."""
    with np.errstate(all="ignore"):
        return {"zero_point": coding_of(y).zero_point, "dtype": y.dtype, "clamp": code_range(y, activation)}


def _arithmetic(operator: FileOperator, inputs: dict[str, Declared], values: Values) -> Arithmetic:
    if (kind := operator.kind) not in _PRODUCTS:
        raise NoArithmetic
    x = inputs["input"]
    w = inputs["weights"]
    y = inputs["output"]
    if x.dtype not in CODES or y.dtype not in CODES or w.dtype not in EIGHT_BIT or w.coding is None:
        raise NoArithmetic
    options, stored = operator.options(_PRODUCTS[kind][0]), values(w.name)
    bias = values(inputs["bias"].name).ravel() if "bias" in inputs else None
    scale = scale_of(x) * np.asarray(w.coding.scale, np.float64) / scale_of(y)
    codes = _codes(y, "NONE" if kind == "BATCH_MATMUL" else fused_activation(options))
    has_wide_sums = x.dtype == np.int16 and (bias is None or bias.dtype == np.int64)
    if scale.max() >= _FAR_OUT and not has_wide_sums:  # LiteRT may wrap there, which no stage does
        raise NoArithmetic
    stage = FixedPoint.from_scale(scale, rounding="q15" if has_wide_sums else "double", **codes)
    w_zero_point = w.coding.zero_point if w.coding.axis is None else 0
    product = Arithmetic(y.name, stored, stored, coding_of(x).zero_point, w_zero_point, bias, stage, scale)
    if kind == "FULLY_CONNECTED":
        product = product._replace(weights=stored.T, stage=FloatScale(scale, rounding="away", **codes))
        keeps_axes = options.KeepNumDims() and len(x.shape) > 1
        return product if keeps_axes else product._replace(as_input=partial(_rows, stored.shape[1]))
    if kind == "BATCH_MATMUL":
        swap = partial(np.swapaxes, axis1=-1, axis2=-2)
        b = swap(stored) if options.AdjY() else stored
        if b.size == b.shape[-2] * b.shape[-1] and b.ndim <= len(x.shape):
            b = b.reshape(b.shape[-2:])
        return product._replace(weights=b, as_input=swap if options.AdjX() else np.asarray)
    filters = stored.transpose(3, 1, 2, 0) if kind == "DEPTHWISE_CONV_2D" else stored
    product = product._replace(weights=filters, weights_zero_point=w_zero_point if w.dtype == np.uint8 else 0)
    if kind == "TRANSPOSE_CONV":
        window = window_of(options, filters.shape[1:3])
        sizes = values(inputs["output_shape"].name)[1:3].tolist()
        starts = [window.padding_for(axis, size)[0] for axis, size in enumerate(sizes)]
        kept = [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]
        spread = Spread(product.input_zero_point, window.stride, window.size, kept)
        return product._replace(
            weights=filters[:, ::-1, ::-1], window={"groups": 1}, as_input=spread, is_transposed=True
        )
    window = window_of(options, filters.shape[1:3], (options.DilationHFactor(), options.DilationWFactor()))
    geometry = {"stride": window.stride, "dilation": window.dilation, "padding": window.padding or "same"}
    # An inner tensor's declared shape may be empty, and is only needed to show a convolution's groups.
    channels = x.shape[3] if len(x.shape) == 4 else _channels(kind, filters, options)
    return product._replace(window=geometry | {"groups": channels // filters.shape[3]})


def _channels(kind: str, filters: np.ndarray, options: Any) -> int:
    return len(filters) // max(options.DepthMultiplier(), 1) if kind == "DEPTHWISE_CONV_2D" else filters.shape[3]


class TfliteOperations(Operations):
    """Each goes by the name of its first output.

    `products` are those that multiply integers, and `known` are the tensors that a run can give.
    """

    def __init__(self, file: File, products: Collection[str], known: Collection[str]) -> None:
        self._file = file
        self._products = set(products)
        self._known = known
        self._declared = {declared.name: declared for declared in file.tensors}

    def varies(self, name: str) -> bool:
        return self._declared[name].value is None and name in self._known

    def constant(self, name: str) -> np.ndarray:
        if (value := self._declared[name].value) is None:
            raise NoArithmetic
        return value

    def __iter__(self) -> Iterator[Operation]:
        return itertools.starmap(self._operation, enumerate(self._file.operators))

    def _operation(self, place: int, operator: FileOperator) -> Operation:
        read, written = (
            [self._file.tensors[index].name if index >= 0 else "" for index in indices]
            for indices in (operator.inputs, operator.outputs)
        )
        inputs = roles("input", read)
        outputs = roles("output", written)
        parameters = _options(operator)
        name = outputs.get("output", f"{operator.kind}#{place}")
        if operator.kind in _PRODUCTS:
            _, axes, own_roles = _PRODUCTS[operator.kind]
            inputs = {role: tensor for role, tensor in zip(own_roles, read, strict=False) if tensor}
            parameters |= {"weights_axes": axes} if axes else {}
        declared = {role: self._declared[tensor] for role, tensor in (inputs | outputs).items()}
        codings = {role: tensor.coding[:2] for role, tensor in declared.items() if tensor.coding}
        product = partial(_arithmetic, operator, declared) if name in self._products else None
        return Operation(name, operator.kind, inputs, outputs, parameters, codings, product)
