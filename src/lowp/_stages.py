"""The path by which released pickles name the output stages."""

from lowp._spec.stages import Accumulator, Dequantize, FixedPoint, FloatScale, IntegerScale

__all__ = ["Accumulator", "Dequantize", "FixedPoint", "FloatScale", "IntegerScale"]
