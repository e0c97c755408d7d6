"""A layer as lowp and NumPy run it. One-off work, such as packing and casting, is done before the timing."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import lowp
from lowp._bench.workload import Workload


class Contender(NamedTuple):
    run: Callable[[], object]
    read: Callable[[], np.ndarray]  # the result of a run, as int8 with channels last


def on_lowp(layer: Workload, kernel: str | None) -> Contender:
    stage = lowp.FloatScale(layer.scale, zero_point=layer.zero_point)
    options: dict[str, Any] = {"bias": layer.bias, "output": stage, "kernel": kernel}
    prepared: Callable[..., np.ndarray]
    if layer.is_conv:
        options.update(stride=layer.stride, padding="same", groups=layer.groups)
        prepared = lowp.prepare_conv2d(layer.b, x_zero_point=layer.a_zero_point, **options)
    else:
        prepared = lowp.prepare(layer.b, a_zero_point=layer.a_zero_point, **options)
    a, out = layer.a, np.empty(layer.out_shape, np.int8)
    return Contender(lambda: prepared(a, out=out), lambda: out)


def on_numpy(layer: Workload, dtype: type) -> Contender:
    """NumPy is timed on the product alone, without the bias and the rescaling."""
    a: np.ndarray = layer.a.astype(dtype) - layer.a_zero_point
    b: np.ndarray = layer.b.astype(dtype)
    sums: np.ndarray = np.empty(layer.out_shape, dtype)
    return Contender(partial(np.matmul, a, b, sums), lambda: layer.finish(sums))
