"""Matrix products on a GPU, through CUDA or wgpu: float16 and float32, and 8-bit with the CPU's bits."""

from lowp.gpu._adapters import Adapter
from lowp.gpu._array import DeviceArray, array
from lowp.gpu._choice import adapters
from lowp.gpu._matmul import Layer, explain, matmul, prepare
from lowp.gpu._plan import Plan

__all__ = ["Adapter", "DeviceArray", "Layer", "Plan", "adapters", "array", "explain", "matmul", "prepare"]
