"""Exact low-precision matrix multiplication."""

import importlib as _importlib
from types import ModuleType as _Module

from lowp import _source  # noqa: F401  (it must see lowp's files before they are imported)
from lowp._blocks.weights import BlockWeights
from lowp._conv import conv2d, prepare_conv2d
from lowp._cpu import get_num_threads, set_num_threads
from lowp._cpu import kernel_names as kernels
from lowp._dense import Dense
from lowp._diagnosis.diagnose import diagnose
from lowp._layer import prepare
from lowp._matmul import explain, matmul
from lowp._quantize import quantize
from lowp._raw import column_sums, requantize, row_sums
from lowp._spec.problem import Spec
from lowp._spec.stages import Accumulator, Dequantize, FixedPoint, FloatScale, IntegerScale
from lowp._storage import load, save

__version__ = "0.1.0"

__all__ = [
    "Accumulator",
    "BlockWeights",
    "Dense",
    "Dequantize",
    "FixedPoint",
    "FloatScale",
    "IntegerScale",
    "Spec",
    "column_sums",
    "conv2d",
    "diagnose",
    "explain",
    "get_num_threads",
    "kernels",
    "load",
    "matmul",
    "prepare",
    "prepare_conv2d",
    "quantize",
    "requantize",
    "row_sums",
    "save",
    "set_num_threads",
]


def __getattr__(name: str) -> _Module:
    """The optional parts import their libraries only when they are first used."""
    if name in ("gpu", "onnx", "tflite", "torch"):
        return _importlib.import_module(f"lowp.{name}")
    raise AttributeError(f"module 'lowp' has no attribute {name!r}")
