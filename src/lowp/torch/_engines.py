"""What computes a layer, on NumPy arrays whose last axis holds the features.

An engine is given by two arrays and a `Form`, which are the operator's arguments: `data`, the memory that it computes
from, and `terms`, its float32 scales and bias.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import lowp
from lowp import _cpu
from lowp._cpu.ops.block_product.panels import Panels
from lowp._cpu.ops.product.weights import PackedShape, PackedWeights
from lowp._dense import Dense
from lowp._spec.checks import check_finite
from lowp._spec.window import Window
from lowp.torch import _layouts
from lowp.torch._images import ImageConvolution
from lowp.torch._scheme import Codes, Scheme


class Form(NamedTuple):
    """All that is known of an engine besides its arrays."""

    shape: tuple[int, ...]  # (N, K), or a convolution's (N, channels in a group, height, width)
    scheme: Scheme
    has_bias: bool
    window: Window | None = None
    groups: int = 1
    kernel: str = ""  # that packed `data`, if it is packed
    scale_dtype: str = "float32"
    version: str = lowp.__version__
    layout: str = ""  # of packed `data`. It comes last, so that a release which has no layouts refuses the form

    @classmethod
    def parse(cls, text: str) -> Form:
        def tuples(value: Any) -> Any:
            return tuple(map(tuples, value)) if isinstance(value, list) else value

        fields = tuples(json.loads(text))
        if len(fields) > len(cls._fields):
            raise RuntimeError(f"this program is from a later lowp than this one, {lowp.__version__}; upgrade lowp")
        form = cls(*fields)
        if form.kernel and not form.layout:
            for_int8, for_blocks = _layouts.UNNAMED[form.kernel]
            form = form._replace(layout=for_blocks if Scheme(*form.scheme).block_size else for_int8)
        return form._replace(scheme=Scheme(*form.scheme), window=form.window and Window(*form.window))


class Engine:
    run: Callable[[np.ndarray, _cpu.Team], np.ndarray]

    def __init__(self, form: Form, values: Codes) -> None:
        codes, scale, bias = values
        self.form, self.dense = form, None
        if form.window:
            scale = check_finite("weight_scale", scale)
            bias = None if bias is None else check_finite("bias", bias)
            self.data = codes.transpose(0, 2, 3, 1).copy()
            self.run = ImageConvolution(self.data, scale, bias, form.window, form.groups).run
        else:
            if form.scheme.block_size:
                self.dense = Dense._from_blocks(bias, *form.scheme.blocks(form.shape[1], codes, scale))
            else:
                self.dense = Dense._from_quantized(codes.T, scale, bias)
            product = self.dense._product
            self.data = product.panels.data if isinstance(product, _cpu.PreparedBlocks) else product.packed.data
            layout = _layouts.name_of(product.kernel, bool(form.scheme.block_size))
            self.form = form._replace(kernel=product.kernel.name, scale_dtype=scale.dtype.name, layout=layout)
            self.run = self.dense._run
        # Blocks keep their scales among their codes.
        terms = [() if form.scheme.block_size else scale, () if bias is None else bias]
        self.terms = np.concatenate([np.asarray(part, np.float32) for part in terms])


def unpack(form: Form, data: np.ndarray, terms: np.ndarray) -> Codes:
    """New arrays. It works for any layout, whether or not this CPU has a kernel that multiplies it."""
    n, k = form.shape[:2]
    scale, bias = terms[:n].copy(), terms[len(terms) - n :].copy() if form.has_bias else None
    if form.window:
        return Codes(data.transpose(0, 3, 1, 2).copy(), scale, bias)
    micro = _layouts.microkernel_with(form.layout)
    if not form.scheme.block_size:
        packed = PackedWeights(PackedShape(micro, 1, k, n), data, np.dtype(np.int8))
        return Codes(packed.unpack()[0].T, scale, bias)
    codes_shape, scale_shape = form.scheme.block_shapes(k, n)
    blank = form.scheme.blocks(k, np.zeros(codes_shape, np.uint8), np.zeros(scale_shape, form.scale_dtype))
    panels = Panels(micro.isa, blank, None)
    panels.data = data
    blocks = panels.unpack()
    return Codes(blocks.codes, blocks.scale, bias)


def dequantize(form: Form, values: Codes) -> np.ndarray:
    """Float32 weights of the form's shape."""
    if not form.scheme.block_size:
        return values.codes * values.scale.reshape(-1, *[1] * (len(form.shape) - 1))
    k = form.shape[1]
    blocks = form.scheme.blocks(k, values.codes, values.scale)
    return (blocks.integers() * blocks.terms(1)[0])[:, :k]
