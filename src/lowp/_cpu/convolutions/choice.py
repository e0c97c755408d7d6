"""Which algorithms can do a convolution, and how many cycles each would take.

Estimates use the traced value of a symbolic size. `Filters.lower` has guarded that the size stays near it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from lowp._cpu.convolutions.algorithms import as_depthwise, as_direct, as_winograd
from lowp._cpu.convolutions.as_product import as_product
from lowp._cpu.convolutions.call import ConvolutionCall
from lowp._cpu.kernels import BYTES_IN_PLACE, HALF_STRIP, ONE_STRIP, WORDS
from lowp._cpu.ops.depthwise.plan import ring_fits
from lowp._cpu.ops.direct import DirectForm
from lowp._cpu.ops.product.patches import gathering_cycles
from lowp._cpu.ops.product.plan import MAX_SLICE_DEPTH, Shape, product_cycles
from lowp._cpu.ops.winograd import lower as winograd
from lowp._cpu.program import Dispatch
from lowp._spec.checks import INT16, INT32, limits
from lowp._spec.symbols import traced

# How filters are used, as the cycles that a byte of Winograd's weights then takes to arrive. Tuned on Zen 5.
REPEATED = 1 / 100  # a prepared layer finds them in the cache
AMONG_OTHERS = 1 / 8  # a model's layer reads them from memory
ONCE = 4  # `conv2d` has to make them too

_MOST_THIN_WEIGHTS = 1024  # up to here, a 1x1 convolution is quicker direct than on arranged rows. From Zen 3.
_LARGEST_BYTE = 255
# Winograd's weights are eight times the bytes. Past this size, only a clear lead in speed is worth that memory.
_BULKY_BYTES, _LEAD_FOR_BULK = 8 << 20, 1.5


class _Algorithm(NamedTuple):
    cycles: float
    lower: Callable[[], Dispatch | None]  # None if it turns out not to apply


def quickest_first(call: ConvolutionCall, use: float) -> list[_Algorithm]:
    """Equal estimates keep the order in which they are listed here."""
    algorithms = [_product(call)]
    is_empty = 0 in (*_out_shape(call), call.problem.sizes.k)
    if not is_empty:
        algorithms += _depthwise(call)
        algorithms += _direct(call)
        algorithms += _winograd(call, use)
    return sorted(algorithms, key=lambda algorithm: algorithm.cycles)


def _out_shape(call: ConvolutionCall) -> tuple[int, ...]:
    return tuple(map(traced, call.out.layout.shape))


def _fits_bytes(call: ConvolutionCall) -> bool:
    """Whether the padded image and the centred filters each fit 8 bits."""
    low, high = call.filters.centred_range
    least, greatest = limits(np.dtype(np.int8))
    return not call.needs_int16 and least <= low and high <= greatest


def _fits_words(call: ConvolutionCall) -> bool:
    """Whether the centred filters fit int16, and their raw sums with any image fit int32."""
    if call.problem.a_dtype.itemsize > 1:
        largest_value = -INT16[0]
    elif call.zero_is_outside:
        largest_value = max(_LARGEST_BYTE, abs(call.filters.image_zero))
    else:
        largest_value = _LARGEST_BYTE
    low, high = call.filters.centred_range
    largest_sum = call.problem.sizes.k * max(-low, high) * largest_value
    return INT16[0] <= low and high <= INT16[1] and largest_sum <= INT32[1]


def _product(call: ConvolutionCall) -> _Algorithm:
    sizes = call.problem.sizes
    planes = call.problem.a_dtype.itemsize
    shape = Shape(call.filters.groups, traced(sizes.m), sizes.k, sizes.n, packs_b=False, wide=False, planes=planes)
    cycles = product_cycles(call.kernel.for_bytes, shape)
    if not call.is_pointwise:
        cycles += gathering_cycles(shape, call.window)
    return _Algorithm(cycles, partial(as_product, call))


def _depthwise(call: ConvolutionCall) -> Iterator[_Algorithm]:
    """It is always chosen where it applies, so it needs no estimate."""
    filters = call.filters
    isa = call.kernel.isa
    sizes = call.problem.sizes
    if filters.channels != 1 or sizes.k > MAX_SLICE_DEPTH or not _fits_words(call):
        return
    if filters.groups == 1 and sizes.n >= isa.lanes:  # the other algorithms fill their vectors too
        return
    if ring_fits(isa, call.window, filters.out_channels):
        yield _Algorithm(0, partial(as_depthwise, call))


def _direct_formats(call: ConvolutionCall) -> list[tuple[str, str]]:
    """The formats of image and filters in which a direct convolution would be exact."""
    formats = []
    if _fits_bytes(call):
        formats += [BYTES_IN_PLACE, ONE_STRIP, HALF_STRIP]
    if _fits_words(call):
        formats.append(WORDS)
    return formats


def _direct(call: ConvolutionCall) -> Iterator[_Algorithm]:
    """One for each format that the kernel has."""
    filters = call.filters
    sizes = call.problem.sizes
    is_too_thin_to_arrange = call.kernel.for_bytes.arranges_a and sizes.k * filters.out_channels <= _MOST_THIN_WEIGHTS
    if call.is_pointwise and filters.groups == 1 and not is_too_thin_to_arrange:
        return  # a product has nothing to gather here
    for formats in _direct_formats(call):
        if micro := call.kernel.in_place(formats):
            form = DirectForm.of(micro, call.window, filters.groups, filters.channels, sizes.n)
            if form.is_possible:
                yield _Algorithm(form.cycles(_out_shape(call)), partial(as_direct, call, form))


def _winograd(call: ConvolutionCall, use: float) -> Iterator[_Algorithm]:
    """Proving that it is exact reads all the weights, so that waits until it is chosen."""
    filters = call.filters
    micro = call.kernel.in_place(WORDS)
    if micro is None or not winograd.suits(call.window, filters.groups):
        return
    channels_are_adjoining_bytes = call.x.layout.column_stride == call.problem.a_dtype.itemsize == 1
    unproved = winograd.WinogradForm(micro, filters.channels, filters.out_channels)
    if channels_are_adjoining_bytes and unproved.is_possible:
        cycles = unproved.cycles(_out_shape(call)) + use * unproved.packed_bytes
        if unproved.packed_bytes > _BULKY_BYTES:
            cycles *= _LEAD_FOR_BULK
        yield _Algorithm(cycles, partial(as_winograd, call, unproved))
