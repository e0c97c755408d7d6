"""What crosses between the caller and a running model: checked feeds in, private copies out."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from lowp._spec.checks import as_array
from lowp.onnx._graph import declared_shape


def check_feeds(feeds: Any, inputs: Mapping[str, onnx.TypeProto], required: list[str]) -> dict[str, Any]:
    if not isinstance(feeds, Mapping):
        raise TypeError(f"feeds must be a dict with the keys {required}, not {reprlib.repr(feeds)}")
    for name in feeds:
        if name not in inputs:
            raise ValueError(f"feeds has {name!r}, which is not an input of the model; it needs {required}")
    if missing := [name for name in required if name not in feeds]:
        raise ValueError(f"feeds lacks {missing}; the model needs {required}")
    return {name: _new_object(_check_feed(f"feeds[{name!r}]", value, inputs[name])) for name, value in feeds.items()}


def _check_feed(label: str, value: Any, declared: onnx.TypeProto) -> Any:
    if not declared.tensor_type.elem_type:
        return value
    array = as_array(label, value)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.tensor_type.elem_type)
    if array.dtype != dtype and not (dtype.kind == "O" and array.dtype.kind == "U"):
        raise TypeError(f"{label} must be {dtype}, not {array.dtype}; convert it with np.asarray(..., '{dtype}')")
    shape = declared_shape(declared)
    if shape is not None and (
        len(shape) != array.ndim
        or any(size not in (None, found) for size, found in zip(shape, array.shape, strict=True))
    ):
        raise ValueError(f"{label} must have shape {str(shape).replace('None', 'any')}, not {array.shape}")
    return array


def _new_object(value: Any) -> Any:
    """The same data under a new identity, so that `remember_last` never takes a refilled array for a constant."""
    if isinstance(value, list):
        return [_new_object(item) for item in value]
    return value.view() if isinstance(value, np.ndarray) else value


def private_copy(result: Any) -> Any:
    """`result` in C order, sharing no memory with a constant, a feed or another result."""
    if isinstance(result, list):
        return [private_copy(item) for item in result]
    return np.array(result, order="C") if isinstance(result, np.ndarray) else result
