"""Blocking, as a pure function: no kernel runs here, so every instruction set is planned for on any CPU."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lowp
from lowp._cpu import LateProduct
from lowp._cpu.kernels import BYTES, TABLE
from lowp._cpu.layout import Layout
from lowp._cpu.ops.depthwise import plan as depthwise
from lowp._cpu.ops.depthwise.lower import DepthwiseFilters
from lowp._cpu.ops.product.plan import Shape, plan_product, slice_depth
from lowp._cpu.program import Array, Machine, Program
from lowp._cpu.runtime.link import Image
from lowp._spec.problem import check_matmul
from lowp._spec.window import Window

MIB = 1 << 20
KERNELS, THREADS, CACHES = st.sampled_from(TABLE), st.integers(1, 256), st.integers(14, 26).map(lambda bits: 2**bits)
EACH_MICROKERNEL = pytest.mark.parametrize("micro", [k.microkernels[BYTES] for k in TABLE], ids=[k.name for k in TABLE])


def sizes(bits, least=0):
    """Spread evenly over magnitudes."""
    return st.integers(0, bits).flatmap(lambda top: st.integers(max(2**top // 2, least), 2**top))


def assert_covers(size, block, count):
    assert (count - 1) * block < size <= count * block


@settings(max_examples=300)
@given(KERNELS, sizes(10), sizes(24), sizes(30), sizes(24), st.booleans(), st.booleans(), THREADS, CACHES)
def test_a_products_blocks_cover_it(kernel, matrices, m, k, n, packs_b, wide, threads, l2_bytes):
    shape = Shape(matrices=matrices, m=m, k=k, n=n, packs_b=packs_b, wide=wide or k > 8192)
    blocks = plan_product(kernel.microkernels[BYTES], shape, Machine(threads, l2_bytes))
    assert_covers(m, blocks.rows, blocks.row_blocks)
    assert_covers(n, blocks.columns, blocks.column_blocks)
    assert slice_depth(k) * 255 * 128 < 2**31
    assert 1 <= blocks.threads <= min(threads, max(blocks.tasks, 1))


@settings(max_examples=300)
@given(KERNELS, sizes(8), sizes(20), sizes(30), sizes(20), st.sampled_from(["int8", "int16"]), THREADS, CACHES)
def test_a_product_needs_little_scratch(machine, kernel, matrices, m, k, n, dtype, threads, l2_bytes):
    machine(threads, l2_bytes)
    a, b = lowp.Spec((matrices, m, k), dtype), lowp.Spec((matrices, k, n), "int8")
    problem = check_matmul(a, b, 3, 5, None, lowp.Accumulator(np.int64))
    explained = LateProduct(kernel, problem.weights, n).explain(problem, None, a, b)
    assert explained.workspace_bytes <= 8 * MIB * explained.threads


@settings(max_examples=200)
@given(KERNELS, st.tuples(*[st.tuples(sizes(6, 1), sizes(6, 1))] * 3), st.tuples(*[sizes(12, 1)] * 4), THREADS)
def test_depthwise_blocks_cover_the_result_in_little_scratch(kernel, geometry, out_shape, threads):
    window, (images, height, width, n), int8 = Window(*geometry, padding=None), out_shape, np.dtype(np.int8)
    if not depthwise.ring_fits(kernel.isa, window, n):
        window = window._replace(stride=(1, 1), dilation=(1, 1))
    x = Layout.contiguous((images, height * window.stride[0], width * window.stride[1], n), int8)
    centred = np.ones((window.size[0] * window.size[1], min(n, 130)), np.int64)
    for group in (1, 2):
        filters = DepthwiseFilters(kernel.isa, group, centred, 0, lowp.Accumulator(np.int64), int8, 0)
        images_in, out = Array.argument(x), Array.argument(Layout.contiguous(out_shape, np.dtype(np.int64)))
        dispatch = filters.lower(Machine(threads, MIB), window, images_in, out)
        plan = depthwise.plan(kernel.isa, window, out_shape, group, threads)
        assert dispatch.tasks * plan.lines * plan.pixels * plan.channels >= np.prod(out_shape)
        assert Image(Program(out.start, [images_in.start], [dispatch])).seat_bytes <= 8 * MIB


@EACH_MICROKERNEL
@pytest.mark.parametrize("packs_b", [False, True])
def test_small_products_stay_on_the_caller_and_large_ones_use_every_thread(micro, packs_b):
    def threads(matrices, m, k, n):
        shape = Shape(matrices=matrices, m=m, k=k, n=n, packs_b=packs_b, wide=False)
        return plan_product(micro, shape, Machine(8, MIB)).threads

    assert threads(1, 1, 16, 16) == threads(1, 16, 16, 16) == 1
    for large in ((1, 1024, 1024, 1024), (1, 1, 4096, 4096), (1, 100_000, 32, 16), (96, 128, 64, 128)):
        assert threads(*large) == 8


@EACH_MICROKERNEL
@pytest.mark.parametrize("panels", [1, 3, 5])
def test_two_threads_split_the_rows_when_the_panels_are_few_and_odd(micro, panels):
    shape = Shape(matrices=1, m=60, k=8192, n=panels * micro.tile_columns, packs_b=False, wide=False)
    blocks = plan_product(micro, shape, Machine(2, 2 * MIB))
    assert blocks.threads == 2
    assert blocks.row_blocks % 2 == 0
