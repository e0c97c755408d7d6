"""The work that every contender is given: one quantized layer, dense or convolutional."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

DENSE_SHAPES = [
    "16x64x64",  # call overhead
    "1x384x1536",  # one token, weights in cache
    "1x4096x4096",  # one token, weights in memory
    "16x1024x1024",
    "128x384x1536",  # MiniLM
    "128x1536x384",
    "384x768x3072",  # BERT
    "1024x1024x1024",
    "12544x32x64",  # MobileNet pointwise: mostly output stage
    "3136x576x64",  # ResNet
    "197x1001x333",  # a tail in every dimension
]
CONV_SHAPES = [
    "224:3:64:7:2",  # ResNet
    "56:64:64:3:1",
    "28:128:256:3:2",
    "14:256:256:3:1",
    "28:128:512:1:1",
    "112:32:32:3:1:dw",  # MobileNet
    "56:144:144:3:2:dw",
    "14:480:480:5:1:dw",
]
SHAPE_FORMS = "MxKxN, or SIZE:IN:OUT:WINDOW:STRIDE for a square convolution, with :dw added for a depthwise one"

_SIZE = "([1-9][0-9]*)"
_CODE_DEVIATION = 74  # of uniform 8-bit values
_RESULT_DEVIATION = 40  # leaves most results unsaturated


class ProductShape(NamedTuple):
    name: str
    a: tuple[int, ...]  # (M, K), or an NHWC image
    b: tuple[int, ...]  # (K, N), or OHWI filters
    columns: int
    stride: int = 1

    @classmethod
    def parse(cls, text: str) -> ProductShape:
        if match := re.fullmatch("x".join([_SIZE] * 3), text):
            m, k, n = map(int, match.groups())
            return cls(text, (m, k), (k, n), n)
        if not (match := re.fullmatch(":".join([_SIZE] * 5) + "(?::dw)?", text)):
            raise ValueError(f"a shape must be {SHAPE_FORMS}, and each size at least 1, not {text!r}")
        size, inputs, outputs, window, stride = map(int, match.groups())
        depthwise = text.endswith(":dw")
        if depthwise and inputs != outputs:
            raise ValueError(f"a depthwise shape must have as many channels IN as OUT, not {text!r}")
        return cls(
            text, (1, size, size, inputs), (outputs, window, window, 1 if depthwise else inputs), outputs, stride
        )


@dataclass(frozen=True)
class Workload:
    """int8 activations times int8 weights, plus a bias, rescaled per channel to int8. Convolutions pad "same"."""

    a: np.ndarray
    b: np.ndarray
    bias: np.ndarray
    scale: np.ndarray
    stride: int
    a_zero_point: int = -3
    zero_point: int = 5

    @classmethod
    def random(cls, shape: ProductShape) -> Workload:
        """Values span the whole 8-bit range, where a kernel that saturates shows itself."""
        random, n = np.random.default_rng(0), shape.columns
        sum_deviation = _CODE_DEVIATION**2 * math.sqrt(math.prod(shape.b) / n)
        return cls(
            a=random.integers(-128, 128, shape.a, np.int8),
            b=random.integers(-127, 128, shape.b, np.int8),
            bias=random.integers(-2000, 2000, n, np.int32),
            scale=(random.uniform(0.5, 1, n) * _RESULT_DEVIATION / sum_deviation).astype(np.float32),
            stride=shape.stride,
        )

    @property
    def is_conv(self) -> bool:
        return self.b.ndim == 4

    @property
    def groups(self) -> int:
        return self.a.shape[-1] // self.b.shape[-1]

    @property
    def padding(self) -> tuple[int, int]:
        """Pixels before and after each spatial axis."""
        total = max((self.out_shape[1] - 1) * self.stride + self.b.shape[1] - self.a.shape[1], 0)
        return total // 2, total - total // 2

    @property
    def out_shape(self) -> tuple[int, ...]:
        if not self.is_conv:
            return len(self.a), len(self.bias)
        size = -(-self.a.shape[1] // self.stride)
        return 1, size, size, len(self.bias)

    @property
    def operations(self) -> int:
        return 2 * math.prod(self.out_shape[:-1]) * self.b.size

    def expected(self, dtype: type = np.float64) -> np.ndarray:
        """The exact result, summed in `dtype`. float64 holds these sums exactly, and BLAS makes it quick."""
        a: np.ndarray
        b: np.ndarray
        a, b = self.a.astype(dtype) - self.a_zero_point, self.b.astype(dtype)
        return self.finish(self._convolve(a, b) if self.is_conv else a @ b)

    def finish(self, sums: np.ndarray) -> np.ndarray:
        scaled = np.rint((sums + self.bias).astype(np.float32) * self.scale)
        return np.clip(scaled + self.zero_point, -128, 127).astype(np.int8)

    def _convolve(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        x = np.pad(x, [(0, 0), self.padding, self.padding, (0, 0)])
        sums, span = np.zeros(self.out_shape, x.dtype), (self.out_shape[1] - 1) * self.stride + 1
        for i, j in np.ndindex(w.shape[1:3]):
            pixels = x[:, i : i + span : self.stride, j : j + span : self.stride]
            sums += pixels @ w[:, i, j].T if self.groups == 1 else pixels * w[:, i, j, 0]
        return sums
