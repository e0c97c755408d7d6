"""Sums never wrap: a result is exact, or it is an OverflowError that leaves `out` as it was."""

import numpy as np
import oracle
import pytest

import lowp
from lowp import Accumulator, Dequantize, FixedPoint, FloatScale, IntegerScale

LEAST, MOST = -(2**31), 2**31 - 1
NEED_INT32 = [Accumulator(), FixedPoint(2**30, 20, dtype=np.int16), IntegerScale(1, 24)]


def as_matmul(a, b, out, **options):
    return lowp.matmul(a, b, out=out, **options)


def as_layer(a, b, out, **options):
    return lowp.prepare(b, **options)(a, out=out)


def as_steps(a, b, out, **options):
    sums = {"row_sums": lowp.row_sums(a), "column_sums": lowp.column_sums(b), "depth": len(b)}
    return lowp.requantize(oracle.sums(a, b), **sums, out=out, **options)


def as_depthwise(a, b, out, *, a_zero_point, b_zero_point, **options):
    x = np.repeat(a[:, None, :, None], b.shape[1], axis=3)
    options |= {"groups": b.shape[1], "x_zero_point": a_zero_point, "w_zero_point": b_zero_point}
    return lowp.conv2d(x, b.T[:, None, :, None], out=out[:, None, None], **options)[:, 0, 0]


@pytest.mark.parametrize("run", [as_matmul, as_layer, as_steps, as_depthwise])
@pytest.mark.parametrize(("a_value", "b_value"), [(0, -128), (0, 127), (255, -128), (255, 127)])
def test_the_boundary_is_exact(kernel, run, a_value, b_value):
    """Each pair of extremes gives the largest or least sum that its zero points allow, and the bias the rest."""
    a, b = np.full((2, 9), a_value, np.uint8), np.full((9, 3), b_value, np.int8)
    terms = {"a_zero_point": 200 if a_value == 0 else 50, "b_zero_point": 70 if b_value < 0 else -70}
    product = oracle.sums(a, b, **terms)[0, 0]
    edge, outward = (MOST, 1) if product > 0 else (LEAST, -1)
    for stage in NEED_INT32:
        out, bias = np.zeros((2, 3), stage.dtype), np.array([0, 0, edge - product])
        oracle.assert_same(
            run(a, b, out, **terms, bias=bias, output=stage), oracle.matmul(a, b, **terms, bias=bias, output=stage)
        )
        out[...], bias[2] = 7, bias[2] + outward
        with pytest.raises(OverflowError, match="int32"):
            run(a, b, out, **terms, bias=bias, output=stage)
        assert (out == 7).all()
    for stage in (Accumulator(np.int64), FloatScale(2**-25), Dequantize(1)):
        found = run(a, b, np.zeros((2, 3), stage.dtype), **terms, bias=bias, output=stage)
        oracle.assert_same(found, oracle.matmul(a, b, **terms, bias=bias, output=stage))


@pytest.mark.parametrize(("edge", "outward"), [(MOST, 1), (LEAST, -1)])
def test_the_boundary_that_a_convolutions_own_weights_set_is_exact(kernel, edge, outward):
    w = np.tile(np.int8([3, -2, 0, 1]), (5, 1, 1, 512))
    x = np.tile(np.where(w[:1] * outward > 0, np.uint8(255), np.uint8(0)), (1, 3, 3, 1))
    bias = np.zeros(5, np.int64)
    bias[-1] = edge - oracle.conv2d(x, w, x_zero_point=100).item(0)
    assert (lowp.conv2d(x, w, x_zero_point=100, bias=bias)[..., -1] == edge).all()
    bias[-1] += outward
    with pytest.raises(OverflowError, match="int32"):
        lowp.conv2d(x, w, x_zero_point=100, bias=bias)


def test_uint32_takes_from_zero_to_its_largest(kernel):
    a, stage = np.full(66051, 255, np.uint8), Accumulator(np.uint32)
    assert lowp.matmul(a, a, bias=[1020], output=stage) == 2**32 - 1
    assert lowp.matmul(a[:1], a[:1], bias=[-65025], output=stage) == 0
    for operand, bias in ((a, 1021), (a[:1], -65026)):
        with pytest.raises(OverflowError, match="uint32"):
            lowp.matmul(operand, operand, bias=[bias], output=stage)


@pytest.mark.parametrize("a_value", [np.int8(-128), np.int8(127), np.uint8(0), np.uint8(255)])
@pytest.mark.parametrize("b_value", [np.int8(-128), np.int8(127), np.uint8(0), np.uint8(255)])
def test_extreme_operands(kernel, a_value, b_value):
    for m, k, n in ((1, 64, 70), (33, 130, 70), (2, 140_000, 2)):
        y = lowp.matmul(np.full((m, k), a_value), np.full((k, n), b_value), output=Accumulator(np.int64))
        assert (y == k * int(a_value) * int(b_value)).all()


def test_terms_may_pass_32_bits_if_the_sum_does_not(kernel):
    a = np.repeat(np.uint8([255, 0]), 90_000)
    assert lowp.matmul(a, np.full_like(a, 255), a_zero_point=128, b_zero_point=-20000) == -20255 * 90_000


def test_one_overflow_among_many_tasks_is_seen(kernel, machine):
    machine(4)
    a, b, bias = np.zeros((2000, 16), np.int8), np.ones((16, 100), np.int8), np.full(100, MOST)
    a[-1, 0] = 1
    layer, out = lowp.prepare(b, bias=bias), np.zeros((2000, 100), np.int32)
    with pytest.raises(OverflowError):
        layer(a, out=out)
    assert not out.any()
    assert (layer(-a, out=out) == bias - a[:, :1]).all()


@pytest.mark.parametrize(("sums", "shape"), [(lowp.row_sums, (1, -1)), (lowp.column_sums, (-1, 1))])
def test_sums_along_an_axis(sums, shape):
    values = np.full(2**24 + 1, -128, np.int8)
    assert sums(values[1:].reshape(shape)).tolist() == [LEAST]
    assert sums(values.reshape(shape), dtype=np.int64).tolist() == [LEAST - 128]
    for operand, dtype in ((values, np.int32), (values[:1], np.uint32)):
        with pytest.raises(OverflowError, match="int64"):
            sums(operand.reshape(shape), dtype=dtype)


@pytest.mark.parametrize(("raw", "bias"), [(2**63 - 1, 1), (-(2**63), -1)])
def test_requantize_does_not_wrap_int64(raw, bias):
    with pytest.raises(OverflowError):
        lowp.requantize(np.int64([[raw]]), Accumulator(np.int64), bias=[bias])


@pytest.mark.parametrize("stage", NEED_INT32, ids=repr)
def test_references_refuse_what_kernels_refuse(stage):
    for acc in (LEAST - 1, MOST + 1):
        with pytest.raises(OverflowError):
            stage.reference([acc])


def test_a_depth_past_the_limit_is_refused_unread():
    row = np.broadcast_to(np.int8(1), (1, 2**31))
    for call in (
        lambda: lowp.matmul(row, row.T),
        lambda: lowp.prepare(row.T),
        lambda: lowp.row_sums(row),
        lambda: lowp.prepare_conv2d(row[None, None]),
    ):
        with pytest.raises(ValueError, match="depth K of 2147483648"):
            call()
    assert lowp.explain(row[:, 1:], row.T[1:]).shape == (1, 1)
