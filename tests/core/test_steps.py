"""What `requantize` and the sums accept, beyond the full set of arguments that random problems give them."""

import numpy as np
import oracle
import pytest
from draws import Draw

import lowp

RAW = lowp.Accumulator()


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((3,), (3,)), ((3,), (3, 3)), ((3, 3), (3,)), ((3,), (3, 3, 3)), ((3, 3, 3), (3,)), ((3, 3, 3), (3, 3))],
    ids=str,
)
@pytest.mark.parametrize(("a_zero_point", "b_zero_point"), [(0, 0), (5, 0), (0, -7), (5, -7)])
def test_only_the_sums_that_the_zero_points_need_are_required(a_shape, b_shape, a_zero_point, b_zero_point):
    a, b = Draw(1).eight_bit(a_shape), Draw(2).eight_bit(b_shape)
    terms = {"a_zero_point": a_zero_point, "b_zero_point": b_zero_point}
    needed = {
        "row_sums": lowp.row_sums(a) if b_zero_point else None,
        "column_sums": lowp.column_sums(b) if a_zero_point else None,
        "depth": 3 if a_zero_point and b_zero_point else None,
    }
    oracle.assert_same(lowp.requantize(lowp.matmul(a, b), RAW, **terms, **needed), oracle.matmul(a, b, **terms))


def test_uint32_sums_are_not_read_as_negative(kernel):
    assert lowp.requantize(np.uint32([2**32 - 1, 2**31]), lowp.Dequantize(1)).tolist() == [2**32, 2**31]


@pytest.mark.parametrize("shape", [(3, 40_000), (40_000, 3), (2, 1500, 70)], ids=str)
def test_long_and_tall_operands(kernel, machine, shape):
    machine(3)
    values = Draw(3).eight_bit(shape)
    oracle.assert_same(lowp.row_sums(values), values.sum(-1, np.int32))
    oracle.assert_same(lowp.column_sums(values), values.sum(-2, np.int32))
    raw, bias = values.astype(np.int32), np.arange(shape[-1], dtype=np.int32)
    oracle.assert_same(lowp.requantize(raw, RAW), raw)
    oracle.assert_same(lowp.requantize(raw, RAW, bias=bias), raw + bias)
