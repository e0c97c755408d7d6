"""A convolution as a product: each output pixel's window is a row of A, and each group is one matrix of a batch."""

from __future__ import annotations

from functools import partial

import numpy as np

from lowp._cpu.convolutions.call import ConvolutionCall
from lowp._cpu.layout import Walk, walk
from lowp._cpu.llvm.ir import I64
from lowp._cpu.ops.epilogue import Epilogue
from lowp._cpu.ops.finish import Borders
from lowp._cpu.ops.product.interleaved import Stack, interleaves
from lowp._cpu.ops.product.lower import PlannedProduct
from lowp._cpu.ops.product.patches import patch_reader
from lowp._cpu.ops.product.weights import PackedWeights
from lowp._cpu.ops.windows import Slide
from lowp._cpu.program import Constant, Dispatch
from lowp._cpu.programs import constant_epilogue
from lowp._spec.checks import INT32

_LEAST_PIXELS_TO_STACK = 192  # a guess: smaller images of a batch should share a block, and its pass over the weights


def as_product(call: ConvolutionCall) -> Dispatch | None:
    """None unless the result's pixels are evenly spaced, as the rows of a matrix must be."""
    filters = call.filters
    x, out = call.x, call.out
    pixels = walk(out.layout.shape[:3], {"out": out.layout.row_strides})
    if pixels.axes:
        return None
    packed = _packed(call)
    group_axis = _group_axis(call, packed)
    epilogue = constant_epilogue(call.problem, filters.terms)
    if epilogue.wide and epilogue.products_fit and _own_sums_fit(call):
        epilogue = epilogue._replace(wide=False)
    if _stacks_lines(call, epilogue):
        return _as_stacked_product(call, packed, epilogue, group_axis, pixels.row_strides["out"])

    rows = walk(x.layout.shape[:3], {"a": x.layout.row_strides})
    reader = None
    if rows.axes or not call.is_pointwise:
        padding = 0 if call.zero_is_outside else filters.image_zero
        reader = patch_reader(call.kernel.isa, x, call.window, filters.channels, padding)
    borders = None
    if call.zero_is_outside:
        borders = _borders(call)
        epilogue = epilogue._replace(wide=True, products_fit=False)
    path = Walk(pixels.m, {"a": rows.row_strides["a"], "out": pixels.row_strides["out"]}, [group_axis])
    product = PlannedProduct(call.kernel.for_bytes, call.machine, path, x, packed, epilogue, out, reader)
    return product.dispatch(borders=borders)


def _packed(call: ConvolutionCall) -> PackedWeights:
    filters = call.filters
    sizes = call.problem.sizes

    def pack() -> PackedWeights:
        matrices = filters.unpack().reshape(filters.groups, sizes.n, sizes.k).transpose(0, 2, 1)
        return filters.pack(call.kernel.for_bytes, matrices)

    packed = filters.once("product", pack)
    filters.drop_original(partial(_from_product, packed, filters.shape))
    return packed


def _from_product(packed: PackedWeights, shape: tuple[int, ...]) -> np.ndarray:
    return packed.unpack().transpose(0, 2, 1).reshape(shape)


def _group_axis(call: ConvolutionCall, packed: PackedWeights) -> dict[str, int]:
    """How far each array moves from one group to the next."""
    filters = call.filters
    n = call.problem.sizes.n
    return {
        "length": filters.groups,
        "a": filters.channels * call.x.layout.column_stride,
        "b": packed.shape.group_stride,
        "out": n * call.out.layout.column_stride,
        "b_zero": n * filters.terms.zero_column_stride,
        "first_column": n,
    }


def _own_sums_fit(call: ConvolutionCall) -> bool:
    """Whether these weights keep every sum to 32 bits and to the stage's limits, though others might not.

    Quantizers give a dead channel a bias that nearly fills int32, which would otherwise be added in 64 bits.
    """
    low, high = call.filters.sum_range(call.problem.a_dtype)
    lowest, highest = call.problem.output._sum_limits
    return max(lowest, INT32[0]) <= low and high <= min(highest, INT32[1])


def _borders(call: ConvolutionCall) -> Borders:
    return Borders(
        down=Slide.of(call.window, 0, call.x.layout),
        across=Slide.of(call.window, 1, call.x.layout),
        owed=Constant(call.filters.owed(call.window)),
        tap_stride=I64.size * call.filters.out_channels,
    )


def _stacks_lines(call: ConvolutionCall, epilogue: Epilogue) -> bool:
    """Whether to gather just one line of each window, as the others are those of the pixels below it."""
    micro = call.kernel.for_bytes
    window = call.window
    images, height, width, _ = call.out.layout.shape
    k = call.problem.sizes.k
    return (
        interleaves(micro, k, call.problem.a_dtype, epilogue, call.out.layout)
        and not (call.zero_is_outside or epilogue.needs_row_sums)
        and window.size[0] > window.stride[0] == window.dilation[0] == 1
        and window.size[1] * call.filters.channels % micro.depth_unit == 0
        and bool((images == 1) | (height * width >= _LEAST_PIXELS_TO_STACK))
        and bool(0 < 2 * width <= micro.block_rows(k, call.machine.l2_bytes)[0])
    )


def _as_stacked_product(
    call: ConvolutionCall, packed: PackedWeights, epilogue: Epilogue, group_axis: dict[str, int], pixel_stride: int
) -> Dispatch:
    window = call.window
    x, out = call.x, call.out
    images, height, width, _ = out.layout.shape
    down, across = (window.padding_for(axis, x.layout.shape[1 + axis]) for axis in (0, 1))
    line = window._replace(size=(1, window.size[1]), padding=(down, across))
    reader = patch_reader(call.kernel.isa, x, line, call.filters.channels, call.filters.image_zero)
    image_axis = {"length": images, "a": x.layout.strides[0], "out": out.layout.strides[0]}
    path = Walk(height * width, {"a": 0, "out": pixel_stride}, [group_axis, image_axis])
    stack = Stack(window.size[0], width)
    return PlannedProduct(call.kernel.for_bytes, call.machine, path, x, packed, epilogue, out, reader, stack).dispatch()
