"""Blocking, as a pure function: no kernel runs here, so every instruction set is planned for on any CPU."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowp._cpu.isa import REGISTRY
from lowp._cpu.plan import ProductShape, plan_product
from lowp._cpu.plan_depthwise import plan_depthwise, suits_depthwise
from lowp._spec.window import Window

MIB = 1 << 20
ISAS, THREADS, CACHES = st.sampled_from(REGISTRY), st.integers(1, 256), st.integers(14, 26).map(lambda bits: 2**bits)
EACH_ISA = pytest.mark.parametrize("isa", REGISTRY, ids=lambda isa: isa.name)


def sizes(bits, least=0):
    """Spread evenly over magnitudes."""
    return st.integers(0, bits).flatmap(lambda top: st.integers(max(2**top // 2, least), 2**top))


def assert_covers(size, block, count):
    assert (count - 1) * block < size <= count * block


@settings(max_examples=300)
@given(ISAS, sizes(10), sizes(24), sizes(30), sizes(24), st.booleans(), st.booleans(), THREADS, CACHES)
def test_a_products_blocks_cover_it_in_little_scratch(isa, matrices, m, k, n, packs_b, wide, threads, l2_bytes):
    shape = ProductShape(matrices=matrices, m=m, k=k, n=n, packs_b=packs_b, wide=wide or k > 8192)
    schedule = plan_product(isa, shape, threads, l2_bytes)
    grid = schedule.fields
    assert_covers(m, grid["block_rows"], grid["row_blocks"])
    assert_covers(n, grid["block_columns"], grid["column_blocks"])
    assert_covers(max(k, 1), grid["slice_depth"], grid["slices"])
    assert grid["slice_depth"] * 255 * 128 < 2**31
    assert schedule.tasks == matrices * grid["row_blocks"] * grid["column_blocks"]
    assert 1 <= schedule.threads <= min(threads, max(schedule.tasks, 1))
    assert schedule.scratch_bytes <= 8 * MIB


@settings(max_examples=200)
@given(ISAS, st.tuples(*[st.tuples(sizes(6, 1), sizes(6, 1))] * 3), st.tuples(*[sizes(12, 1)] * 4), THREADS)
def test_depthwise_blocks_cover_the_result_in_little_scratch(isa, geometry, out_shape, threads):
    window = Window(*geometry, padding=None)
    if not suits_depthwise(isa, window, out_shape[3]):
        window = window._replace(stride=(1, 1), dilation=(1, 1))
    schedule = plan_depthwise(isa, window, out_shape, window.size[0] * window.size[1] // 2 + 1, threads)
    for size, axis in zip(out_shape[1:], ("line", "row", "column"), strict=True):
        assert_covers(size, schedule.fields[f"block_{axis}s"], schedule.fields[f"{axis}_blocks"])
    assert schedule.scratch_bytes <= 8 * MIB


@EACH_ISA
@pytest.mark.parametrize("packs_b", [False, True])
def test_small_products_stay_on_the_caller_and_large_ones_use_every_thread(isa, packs_b):
    def threads(matrices, m, k, n):
        shape = ProductShape(matrices=matrices, m=m, k=k, n=n, packs_b=packs_b, wide=False)
        return plan_product(isa, shape, 8, MIB).threads

    assert threads(1, 1, 16, 16) == threads(1, 16, 16, 16) == 1
    for large in ((1, 1024, 1024, 1024), (1, 1, 4096, 4096), (1, 100_000, 32, 16), (96, 128, 64, 128)):
        assert threads(*large) == 8


@EACH_ISA
@pytest.mark.parametrize("panels", [1, 3, 5])
def test_two_threads_split_the_rows_when_the_panels_are_few_and_odd(isa, panels):
    n = panels * isa.tile_columns
    shape = ProductShape(matrices=1, m=60, k=8192, n=n, packs_b=False, wide=False)
    schedule = plan_product(isa, shape, 2, 2 * MIB)
    assert schedule.threads == 2
    assert schedule.fields["row_blocks"] % 2 == 0
