"""An operator with its input tensors, as its translator sees it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tflite

from lowp._graph.primitives import INT8, INT16, INT32, INT64, NARROW, UINT8
from lowp._graph.tensor import Coding, Tensor, clip
from lowp._spec.checks import limits
from lowp.tflite._file import Declared, File, FileOperator
from lowp.tflite._fixed_point import round_away

CODES = (INT8, UINT8, INT16)
RANGES = {
    "NONE": (-np.inf, np.inf),
    "RELU": (0, np.inf),
    "RELU6": (0, 6),
    "RELU_N1_TO_1": (-1, 1),
    "RELU_0_TO_1": (0, 1),
}
_FUSED = {getattr(tflite.ActivationFunctionType, name): name for name in ("NONE", "RELU", "RELU6", "RELU_N1_TO_1")}


class Unsupported(Exception):
    """A form of an operator that lowp lacks. The message follows the operator's name: "on float32"."""


class TfliteNode(NamedTuple):
    file: File
    operator: FileOperator
    inputs: list[Tensor | None]
    outputs: list[Declared]

    @property
    def kind(self) -> str:
        return self.operator.kind

    def options(self, name: str) -> Any:
        return self.operator.options(name)

    def optional(self, index: int) -> Tensor | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def input(self, index: int, dtypes: Sequence[np.dtype] | None = None) -> Tensor:
        tensor = self.optional(index)
        if tensor is None:
            raise ValueError(f"it lacks input {index}")
        if dtypes and tensor.dtype not in dtypes:
            raise Unsupported(f"on {tensor.dtype}")
        return tensor

    def all_inputs(self) -> list[Tensor]:
        return [self.input(i) for i in range(max(len(self.inputs), 1))]

    def constant(self, index: int, role: str) -> np.ndarray:
        value = self.input(index).value
        if value is None:
            raise Unsupported(f"whose {role} is not constant")
        return value

    def integers(self, index: int, role: str) -> list[int]:
        """A short constant, flattened."""
        value = self.constant(index, role)
        if value.dtype not in (INT32, INT64) or value.size > max(64, len(self.outputs)):
            raise ValueError(f"its {role} must be a few integers, not {value.dtype} of shape {value.shape}")
        return value.ravel().tolist()

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the first output."""
        dtype = self.outputs[0].dtype
        assert dtype is not None
        return dtype

    @property
    def coding(self) -> Coding:
        """The coding of the first output."""
        return coding_of(self.outputs[0])

    @property
    def scale(self) -> float:
        return scale_of(self.outputs[0])

    def code_range(self, activation: str) -> tuple[int, int]:
        return code_range(self.outputs[0], activation)

    def to_codes(self, steps: Tensor, activation: str = "NONE") -> Tensor:
        """The output that lies `steps` from its zero point."""
        zero_point = self.coding.zero_point
        codes = steps + zero_point if zero_point else steps
        bounds = self.code_range(activation)
        if steps.dtype == INT32 and self.dtype in NARROW and bounds == limits(self.dtype):
            return codes.saturate(self.dtype)
        return clip(codes, *bounds).cast(self.dtype)


Translator: TypeAlias = Callable[[TfliteNode], "Tensor | list[Tensor]"]


def fused_activation(options: Any) -> str:
    number = options.FusedActivationFunction()
    if number not in _FUSED:
        raise Unsupported(f"with fused activation {number}")
    return _FUSED[number]


def coding_of(tensor: Tensor | Declared) -> Coding:
    """An activation's one scale, as float32, and zero point."""
    coding, dtype = tensor.coding, tensor.dtype
    if coding is None or dtype is None:
        raise Unsupported(f"on {dtype} without a scale")
    if coding.axis is not None:
        raise Unsupported("with a scale per channel")
    low, high = limits(dtype)
    if not (0 < coding.scale < np.inf and low <= coding.zero_point <= high):
        raise ValueError(f"a tensor of {dtype} has the scale {coding.scale} and the zero point {coding.zero_point}")
    return coding


def code_range(output: Declared, activation: str) -> tuple[int, int]:
    """The codes of `output` that an activation lets through."""
    scale, zero_point, _ = coding_of(output)
    assert output.dtype is not None
    least, most = limits(output.dtype)
    low, high = (round_away(np.array(RANGES[activation], np.float32) / scale) + zero_point).tolist()
    return int(max(low, least)), int(min(high, most))


def scale_of(tensor: Tensor | Declared) -> float:
    """The tensor's scale in float64, in which LiteRT works out its multipliers."""
    return float(coding_of(tensor).scale)


def centred(x: Tensor) -> Tensor:
    """Codes less their zero point, as int32."""
    zero_point = coding_of(x).zero_point
    return x.cast(INT32) - zero_point if zero_point else x.cast(INT32)
