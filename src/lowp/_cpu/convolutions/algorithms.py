"""Dispatches for the algorithms that multiply by centred filters: depthwise, direct and Winograd.

Each reads a copy of the image whose bytes may have had their top bit flipped, which moves the zero point as well.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from lowp._cpu.convolutions.call import ConvolutionCall
from lowp._cpu.ops import direct
from lowp._cpu.ops.depthwise.lower import DepthwiseFilters, choose_group, copy_shift
from lowp._cpu.ops.epilogue import flip_shift
from lowp._cpu.ops.product.weights import PackedWeights
from lowp._cpu.ops.winograd import lower as winograd
from lowp._cpu.program import Dispatch
from lowp._cpu.programs import is_wide


def as_depthwise(call: ConvolutionCall) -> Dispatch | None:
    filters = call.filters
    isa = call.kernel.isa
    wide = is_wide(call.problem)
    group = choose_group(isa, filters.centred_range, call.needs_int16)
    zero = filters.image_zero + copy_shift(isa, group, call.problem.a_dtype)

    def pack() -> DepthwiseFilters:
        return DepthwiseFilters(isa, group, filters.centred_rows().T, filters.starts(zero), filters.stage, wide)

    packed = filters.once(("depthwise", group, zero, wide), pack)
    return packed.lower(call.machine, call.window, call.x, filters.image_zero, call.out)


def as_direct(call: ConvolutionCall, form: direct.DirectForm) -> Dispatch:
    filters = call.filters
    micro = form.micro
    shift = 0 if micro.value_bytes > 1 else flip_shift(call.problem.a_dtype, micro.isa.a_is_unsigned)
    epilogue = filters.columnwise(filters.image_zero + shift, is_wide(call.problem))
    packed = filters.once(form, lambda: filters.pack(micro, form.matrices(filters.centred())))
    holds_original_bytes = micro.value_bytes == 1 and form.merged == 1 and filters.weights.zero_point.is_zero
    if holds_original_bytes:
        filters.drop_original(partial(_from_direct, form, packed, filters.shape, filters.weights.dtype))
    return direct.lower(form, call.machine, call.window, packed, epilogue, call.x, shift, filters.image_zero, call.out)


def _from_direct(form: direct.DirectForm, packed: PackedWeights, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return form.centred(packed.unpack()).reshape(shape).view(dtype)


def as_winograd(call: ConvolutionCall, unproved: winograd.WinogradForm) -> Dispatch | None:
    """None if it would not be exact with these filters."""
    filters = call.filters
    zero = filters.image_zero + flip_shift(call.problem.a_dtype, to_unsigned=True)
    # With no padding, pixels past the edge reach only outputs that are thrown away, so any value will do.
    padding = zero if call.problem.is_padded else 0
    form = filters.once(("proof", padding), lambda: winograd.prove(unproved, filters.centred(), padding))
    if form is None:
        return None

    def pack() -> PackedWeights | None:
        matrices = form.matrices(filters.centred())
        return None if matrices is None else filters.pack(form.micro, matrices)

    packed = filters.once(form, pack)
    if packed is None:
        return None
    epilogue = filters.columnwise(zero, is_wide(call.problem))
    return winograd.lower(form, call.machine, call.window, packed, epilogue, call.x, padding, call.out)
