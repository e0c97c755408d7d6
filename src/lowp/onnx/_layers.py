"""ONNX's products and convolutions as calls to lowp, with the weights packed once."""

from __future__ import annotations

from typing import Any

import numpy as np

import lowp
from lowp._spec.stages import Stage
from lowp.onnx._epilogue import Epilogue
from lowp.onnx._node import Node
from lowp.onnx._remember import remember_last
from lowp.onnx._windows import Axis, Window

_UNIT_AXIS = Axis(taps=1, stride=1, dilation=1, before=0, after=0)


def _or_zero(zero_point: np.ndarray | None) -> Any:
    return 0 if zero_point is None else zero_point


def _per_channel(bias: np.ndarray | None, channels: int) -> np.ndarray | None:
    return bias.repeat(channels) if bias is not None and bias.size == 1 else bias


class Product:
    """MatMul or Gemm on 8-bit operands."""

    def __init__(self, node: Node) -> None:
        self._transposes_a, self._transposes_b = node.attribute("transA", 0), node.attribute("transB", 0)
        self._prepared = remember_last(self._prepare)

    def __call__(
        self, a: np.ndarray, a_zero_point: Any, b: np.ndarray, b_zero_point: Any, epilogue: Epilogue
    ) -> np.ndarray:
        # A vector becomes a matrix for the time being, so that scales along rows and columns line up.
        rows = a[None] if a.ndim == 1 else a.T if self._transposes_a else a
        per_call = {"a_zero_point": _or_zero(a_zero_point), "output": epilogue.stage}
        if b.ndim in (1, 2):
            y = self._prepared(b, b_zero_point, epilogue.bias)(rows, **per_call)
        else:
            y = lowp.matmul(rows, b, b_zero_point=_or_zero(b_zero_point), bias=epilogue.bias, **per_call)
        return epilogue.finish(y).squeeze(tuple(axis for axis, x in [(-2, a), (-1, b)] if x.ndim == 1))

    def _prepare(self, b: np.ndarray, zero_point: np.ndarray | None, bias: np.ndarray | None) -> Any:
        columns = b[:, None] if b.ndim == 1 else b.T if self._transposes_b else b
        return lowp.prepare(columns, b_zero_point=_or_zero(zero_point), bias=_per_channel(bias, columns.shape[1]))


class Convolution:
    """Conv on 8-bit operands, in one or two dimensions.

    The result is a channels-first view of channels-last memory, so the next convolution reads it without a copy.
    """

    def __init__(self, node: Node) -> None:
        self._window = Window(node)
        self._groups = node.attribute("group", 1)
        self._prepared = remember_last(self._prepare)

    def __call__(
        self, x: np.ndarray, x_zero_point: Any, w: np.ndarray, w_zero_point: Any, epilogue: Epilogue
    ) -> np.ndarray:
        if w.ndim not in (3, 4):
            raise NotImplementedError(
                f"lowp convolves in one or two dimensions, but w has shape {w.shape}; "
                "quantize the model in QDQ form, where such a convolution runs in floats"
            )
        axes = self._window.axes(x.shape[2:], w.shape[2:])
        # As a tuple it is compared by value: dynamic quantization makes a new array, often equal, in every run.
        padding_value = tuple(np.ravel(_or_zero(x_zero_point)).tolist())
        conv = self._prepared(w, w_zero_point, padding_value, epilogue.bias, epilogue.stage, axes)
        y = epilogue.finish(conv(_channels_last(x))).transpose(0, 3, 1, 2)
        return y[:, :, 0] if x.ndim == 3 else y

    def _prepare(
        self,
        w: np.ndarray,
        w_zero_point: np.ndarray | None,
        x_zero_point: tuple[int, ...],
        bias: np.ndarray | None,
        stage: Stage,
        axes: tuple[Axis, ...],
    ) -> Any:
        height, width = (_UNIT_AXIS, *axes)[-2:]
        return lowp.prepare_conv2d(
            _channels_last(w),
            stride=(height.stride, width.stride),
            padding=((height.before, height.after), (width.before, width.after)),
            dilation=(height.dilation, width.dilation),
            groups=self._groups,
            x_zero_point=np.array(x_zero_point),
            w_zero_point=_or_zero(w_zero_point),
            bias=_per_channel(bias, len(w)),
            output=stage,
        )


def _channels_last(x: np.ndarray) -> np.ndarray:
    """NCHW as NHWC, and NCW as an image one pixel high."""
    return (x[:, :, None] if x.ndim == 3 else x).transpose(0, 2, 3, 1)


def layer_for(node: Node) -> Product | Convolution:
    return Convolution(node) if "Conv" in node.kind else Product(node)
