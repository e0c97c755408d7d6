"""Seeded problems on every kernel, against the oracle."""

import itertools

import isa_models
import numpy as np
import problems
import pytest
from draws import Draw

import lowp
from lowp._cpu.kernels.folded import _MOST_ROWS_WITH_XOR, Folded
from lowp._cpu.ops.product.lower import LEAST_ROWS_TO_FUSE

BOTH_WAYS = pytest.mark.parametrize("prepared", [False, True], ids=["matmul", "prepared"])


@pytest.mark.parametrize("kind", problems.KINDS)
def test_any_arguments(kernel, kind):
    for seed in range(400 if kind is problems.product else 100):
        kind(Draw(seed))


@BOTH_WAYS
def test_each_dimension_from_zero_to_past_two_tiles(kernel, prepared):
    micro = isa_models.microkernel(kernel)
    heights, k, n = [micro.tile_rows + 1], micro.isa.vector_bytes + 3, micro.tile_columns + 1
    if isinstance(micro, Folded):  # its tile is a whole block, multiplied in one of two ways
        heights, k = [2, _MOST_ROWS_WITH_XOR + 1], 67
    shapes = [(rows, k, n) for rows in range(2 * heights[-1] + 1)]
    shapes += [(micro.tile_rows * tiles + extra, k, n) for tiles in (1, 2) for extra in (-1, 0, 1)]
    for m in heights:
        shapes += [(m, depth, n) for depth in range(2 * k)] + [(m, k, columns) for columns in range(2 * n + 1)]
    shapes += [(LEAST_ROWS_TO_FUSE + columns % 7, k, columns) for columns in range(2 * n + 1)]
    for seed, sizes in enumerate(shapes):
        problems.product(Draw(seed), sizes, prepared)


@pytest.mark.parametrize("rows", [1, 625])
def test_every_mix_of_signs_and_extremes_in_four_neighbouring_products(kernel, rows):
    quads = np.array([*itertools.product((-128, -1, 0, 1, 127), repeat=4)], np.int8)
    layer = lowp.prepare(quads.T)
    result = np.concatenate([layer(a) for a in quads.reshape(-1, rows, 4)])
    assert np.array_equal(result, quads.astype(np.int64) @ quads.T)


@pytest.mark.parametrize("order", "CF")
def test_every_mix_of_signs_and_extremes_against_an_unprepared_b(kernel, order):
    rows = np.repeat([*itertools.product((-128, -1, 0, 1, 127), repeat=2)], 32, axis=0).reshape(25, 64).astype(np.int8)
    b = np.tile(rows.T, 3).copy(order)
    assert np.array_equal([lowp.matmul(a, b) for a in rows], rows.astype(np.int64) @ b)


@BOTH_WAYS
def test_a_few_rows(kernel, prepared):
    for seed in range(150):
        draw = Draw(seed)
        problems.product(draw, (draw.randint(1, 5), draw.size(300), draw.size(300)), prepared)


@pytest.mark.parametrize(("cores", "l2_bytes"), [(1, 16 << 10), (3, 64 << 10), (8, 2 << 20)])
def test_across_blocks_and_threads(kernel, machine, cores, l2_bytes):
    machine(cores, l2_bytes)
    shapes = [(1100, 20, 70), (130, 300, 140), (1, 700, 1100), (4, 2100, 300), (20, 40, 2100), (60, 1024, 20)]
    for seed, sizes in enumerate(shapes, cores):
        for prepared in (False, True):
            problems.product(Draw(seed), sizes, prepared)
        problems.steps(Draw(seed), sizes)
        problems.dense(Draw(seed), sizes)
    for seed in range(100 * cores, 100 * cores + 8):
        problems.product(Draw(seed))
        problems.convolution(Draw(seed), (2, 24, 40))
        problems.convolution(Draw(seed), (150, 1, 1 + seed % 2))


@pytest.mark.parametrize("k", [8191, 8192, 8193, 16384, 16385, 25000])
def test_depths_that_are_cut_into_slices(kernel, machine, k):
    machine(2)
    for seed, (m, n) in enumerate([(1, 17), (3, 1), (7, 9)], k):
        for prepared in (False, True):
            problems.product(Draw(seed), (m, k, n), prepared)
    problems.steps(Draw(k), (2, k, 17))
    problems.dense(Draw(k), (3, k, 5))
