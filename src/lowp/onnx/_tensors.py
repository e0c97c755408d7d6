"""ONNX's tensors and types as NumPy's."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx

from lowp.onnx._external import ExternalData

MAX_SPARSE_BYTES = 2**31  # once it is dense
_NO_FILES = ExternalData(None)


def numpy_dtype(number: int, owner: str) -> np.dtype:
    try:
        return onnx.helper.tensor_dtype_to_np_dtype(number)
    except KeyError:
        raise ValueError(
            f"{owner} has the data type {number}, which onnx {onnx.__version__} does not define; "
            "if the model is newer than that, run `pip install -U onnx`"
        ) from None


def to_array(name: str, tensor: onnx.TensorProto, files: ExternalData = _NO_FILES, raw: Any = None) -> np.ndarray:
    """`raw` is its `raw_data`, if that was read apart from it. Plain numbers are a view of that."""
    dtype = numpy_dtype(tensor.data_type, repr(name))
    if tensor.data_location == tensor.EXTERNAL:
        raw = files.read(tensor, math.prod(tensor.dims) * dtype.itemsize)
    elif raw is None and tensor.HasField("raw_data"):
        raw = tensor.raw_data
    with _checking(name, dtype, tensor.dims):
        if raw is None:
            return onnx.numpy_helper.to_array(tensor)
        if dtype.isbuiltin == 1 and dtype.kind in "biuf" and sys.byteorder == "little":
            return np.frombuffer(memoryview(raw).toreadonly(), dtype).reshape(tensor.dims)
        packed = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=bytes(raw))
        return onnx.numpy_helper.to_array(packed)  # such as 4-bit codes, two to a byte


def sparse_to_array(name: str, sparse: onnx.SparseTensorProto) -> np.ndarray:
    """Each index counts through the whole tensor, or is a row with one number for each axis."""
    values, indices = to_array(name, sparse.values), to_array(name, sparse.indices)
    shape = tuple(sparse.dims)
    if math.prod(shape) * values.itemsize > MAX_SPARSE_BYTES:
        raise ValueError(f"{name!r} has the shape {shape}, but a sparse tensor may stand for at most 2 GiB")
    with _checking(name, values.dtype, shape):
        dense = np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
        if len(indices) != len(values):
            raise ValueError(f"it has {len(indices)} indices for {len(values)} values")
        places = indices.T if indices.ndim == 2 else np.unravel_index(indices, shape)
        dense.flat[np.ravel_multi_index(tuple(places), shape)] = values
    return dense


@contextmanager
def _checking(name: str, dtype: np.dtype, shape: Any) -> Iterator[None]:
    try:
        if min(shape, default=0) < 0:
            raise ValueError("a size is negative")
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"the model is damaged, as {name!r} does not hold {dtype} {tuple(shape)}: {error}") from None
