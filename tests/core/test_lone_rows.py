"""One row against whole panels of a small B, which has code of its own."""

import numpy as np
import oracle
import pytest

import lowp

STAGES = {
    "sums": lowp.Accumulator(),
    "fixed point": lowp.FixedPoint(2**30 + 12345, 9, zero_point=-3, dtype=np.int8),
    "float scale": lowp.FloatScale(np.linspace(1e-4, 1e-3, 150, dtype=np.float32), zero_point=100, dtype=np.uint8),
}


@pytest.mark.parametrize("stage", STAGES)
def test_each_term_reaches_a_lone_row(kernel, stage):
    rng = np.random.default_rng(0)
    for k, dtype, b_zero_point in [(128, np.uint8, 0), (13, np.int8, 0), (36, np.uint8, 5)]:
        a, b = rng.integers(0, 256, (1, k)).astype(dtype), rng.integers(-128, 128, (k, 150), np.int8)
        terms = {"a_zero_point": 77, "b_zero_point": b_zero_point, "output": STAGES[stage]}
        terms["bias"] = rng.integers(-9999, 9999, 150, np.int32)
        oracle.assert_same(lowp.prepare(b, **terms)(a), oracle.matmul(a, b, **terms))
