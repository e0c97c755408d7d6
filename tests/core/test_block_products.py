"""Products with block weights: each kernel against the NumPy reference, and that against float64."""

import sys

import block_problems
import isa_models
import numpy as np
import oracle
import pytest
from block_problems import FORMS, PLAIN_FORMS, block_dense
from child import in_child
from draws import Draw
from guards import GuardedPolicy, guarded_memory
from workload import use_threads

import lowp
from lowp._cpu import memory
from lowp._cpu.ops.block_product.panels import tile_shape
from lowp._cpu.python import calls
from lowp._graph.block_reference import block_product


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_the_reference_is_a_product_of_rounded_rows(form):
    draw = Draw(3)
    w = block_problems.weights(draw, form, 417, 9)
    k, bias = w.shape[0], draw.fractions((9,)).astype(np.float32)
    # Each run is whole steps of its own size, give or take less than half of one.
    codes, step = draw.integers(-126, 126, (5, k)).astype(float), 0.1 + draw.fractions((5, k // 32 + 1))
    crumbs, step = 0.9 * (draw.fractions((5, k)) - 0.5), step.repeat(32, axis=1)[:, :k]
    codes[:, ::32], crumbs[:, ::32] = -127, 0
    found, weights = block_product((codes + crumbs) * step, w._arrays, bias), w.dequantize().astype(float)
    size = np.abs(codes * step) @ np.abs(weights) + 1
    assert (np.abs(found - ((codes * step) @ weights + bias)) < 1e-6 * size).all()


def test_every_format_equals_the_reference(kernel):
    for seed, form in enumerate(FORMS):
        block_dense(Draw(seed), form, (1, 750, 70), np.float32)


def test_every_tile_height(kernel):
    for m in range(1, tile_shape(isa_models.microkernel(kernel).isa).rows + 2):
        block_dense(Draw(m), "Q4_0", (m, 96, 65), np.float32)


@pytest.mark.parametrize("form", ["Q4_K", "Q6_K", "IQ4_NL", PLAIN_FORMS[-1]], ids=str)
def test_many_rows_in_slices_on_three_threads(kernel, machine, form):
    machine(3, 256 << 10)
    block_dense(Draw(0), form, (120, 1800, 200), np.float32)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_extreme_codes(kernel, bits):
    block_problems.extreme_codes(bits)


def test_unusual_values_stay_in_their_own_rows(kernel):
    w = lowp.BlockWeights(np.arange(1, 129).reshape(64, 2) % 15 + 1, np.full((2, 2), 2.0**-12), block_size=32)
    x = np.ones((8, 64), np.float32)
    x[:3, 40] = np.nan, np.inf, -np.inf
    x[3:] *= np.float32([0, 2.0**-120, 2.0**-110, 3e38, 1])[:, None]
    y = np.array(list(map(lowp.Dense(w), x)))
    oracle.assert_same(y, block_product(x, w._arrays, None))
    assert np.isnan(y[:3]).all()
    assert (y[3:5] == 0).all()
    np.testing.assert_allclose(y[5:], x[5:].astype(float) @ w.dequantize(), rtol=1e-5)


def test_row_counts_share_plans_and_a_row_ignores_its_batch(machine, monkeypatch):
    machine(2, 64 << 10)
    draw, plans, bind = Draw(0), [], calls.bind
    w, x = block_problems.weights(draw, "Q4_0", 320, 130), draw.fractions((256, 320)).astype(np.float32)
    layer, expected = lowp.Dense(w), block_product(x, w._arrays, None)
    monkeypatch.setattr(calls, "bind", lambda *arguments: plans.append(0) or bind(*arguments))
    for m in range(65, 257):
        oracle.assert_same(layer(x[:m]), expected[:m])
    assert len(plans) == 8
    for m in range(65):
        oracle.assert_same(layer(x[:m]), expected[:m])


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@in_child
def test_nothing_past_an_array_is_touched():
    for end in ("first", "last"):
        memory.policy = GuardedPolicy(end)
        use_threads(2)
        for name in lowp.kernels():
            isa_models.select(name, pytest.MonkeyPatch())
            for form, m in [("Q4_K", 120), ("IQ4_NL", 1), ("Q4_0", 7), (PLAIN_FORMS[0], 1), (PLAIN_FORMS[-1], 120)]:
                for k, n in (1, 1), (128, 64), (1100, 65):
                    block_dense(Draw(k, allocate=guarded_memory(end)), form, (m, k, n), np.float32)
