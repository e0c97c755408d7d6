"""Exact low-precision matrix multiplication."""

from lowp._problem import Spec
from lowp._stages import Accumulator, Dequantize, FixedPoint, FloatScale, IntegerScale

__version__ = "0.1.0"

__all__ = ["Accumulator", "Dequantize", "FixedPoint", "FloatScale", "IntegerScale", "Spec"]
