"""Float products by large constant weights, which are packed once so that each run reads them in order."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lowp._graph import build, ops
from lowp._graph.operators.float_convolution import UNBOUNDED, FloatConvolution
from lowp._graph.primitives import FLOAT32
from lowp._graph.sizes import count
from lowp._graph.tensor import Tensor, labelled, make
from lowp._spec.window import check_window

# Guesses. Fewer weights stay in the level 2 cache, where their order matters little. Fewer columns would be padded.
_LEAST_WEIGHTS = 2**17
_LEAST_COLUMNS = 16


@dataclass(frozen=True, eq=False)
class FloatLayer(FloatConvolution):
    """A 1x1 convolution, which adds its products in the same order as `ops.MatMul`."""

    title = "float product"


def with_weights_packed(tensor: Tensor) -> Tensor:
    """The same bits by a `FloatLayer` if that is quicker, or else `tensor` itself."""
    if not isinstance(tensor.op, ops.MatMul):
        return tensor
    x, w = tensor.inputs[0], tensor.inputs[1].value
    if w is None or w.ndim != 2 or w.size < _LEAST_WEIGHTS or w.shape[1] < _LEAST_COLUMNS:
        return tensor
    filters = w.T[:, None, None, :]
    no_bias = np.full(len(filters), -0.0, FLOAT32)  # adding this keeps the sign of a zero too
    window = check_window(filters.shape, stride=1, padding=0, dilation=1)
    layer = FloatLayer(filters, no_bias, window, groups=1, bounds=UNBOUNDED, is_fused=True)
    with labelled(*tensor.label):
        pixels = build.reshape(x, (1, count(x.shape[:-2]), *x.shape[-2:]))
        return build.reshape(make(layer, [pixels], (*pixels.shape[:3], len(filters)), FLOAT32), tensor.shape)
