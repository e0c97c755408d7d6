"""The geometry that convolutions and pools share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tflite

from lowp._graph.tensor import Tensor
from lowp._spec.window import Window, check_window
from lowp.tflite._file import check_shape

_MAX_STEP = 2**15 - 1  # LiteRT holds strides and dilations in 16 bits


def window_of(options: Any, size: Sequence[Any], dilation: tuple[int, int] = (1, 1)) -> Window:
    paddings = {tflite.Padding.SAME: "same", tflite.Padding.VALID: "valid"}
    padding = paddings.get(options.Padding(), str(options.Padding()))
    window = check_window((1, *size, 1), (options.StrideH(), options.StrideW()), padding, dilation)
    if min(window.size) < 1 or max(*window.stride, *window.dilation) > _MAX_STEP:
        raise ValueError(f"its window has the size {window.size}, stride {window.stride} and dilation {dilation}")
    return window


def image_shape(x: Tensor) -> tuple[int, int, int, int]:
    if x.ndim != 4:
        raise ValueError(f"its input must be (batch, height, width, channels), not of shape {x.shape}")
    batch, height, width, channels = x.shape
    return batch, height, width, int(channels)


def geometry(window: Window, x: Tensor) -> dict[str, Any]:
    """The keywords that slide `window` over `x`."""
    batch, height, width, channels = image_shape(x)
    padding = window.padding_for(0, height), window.padding_for(1, width)
    check_shape("its padded input", (batch, height + sum(padding[0]), width + sum(padding[1]), channels))
    return {"stride": window.stride, "dilation": window.dilation, "padding": padding}
