"""Products past a device's limits."""

import numpy as np
import pytest
from gpu.oracles import (
    assert_same,
    assert_within_bound,
    broadcastable,
    exact_sums,
    generators,
    operand_shapes,
    random_array,
    random_zero_points,
)
from hypothesis import given, settings

from lowp import Spec, gpu

on_a_small_device = pytest.mark.usefixtures("small_device")


@on_a_small_device
@settings(max_examples=25)
@given(operand_shapes(max_size=45), generators)
def test_split_float_products(shapes, random):
    a, b = (random_array(random, shape, np.float32) for shape in shapes)
    c = random_array(random, broadcastable(random, np.shape(a @ b)), np.float32)
    assert_within_bound(gpu.matmul(a, b, alpha=2, beta=3, c=c), a, b, 2, 3, c)


@on_a_small_device
@settings(max_examples=25)
@given(operand_shapes(), generators)
def test_split_integer_products(shapes, random):
    a, b = random_array(random, shapes[0], np.uint8), random_array(random, shapes[1], np.int8)
    options = random_zero_points(random, *shapes)
    assert_same(gpu.matmul(a, b, **options), exact_sums(a, b, **options), np.int32)


@on_a_small_device
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        pytest.param((2, 5001), (5001, 3), id="one row of a is past a binding"),
        pytest.param((2, 3), (3, 2101), id="one row of b is past a binding"),
        pytest.param((301, 1), (1, 1), id="rows are past a dispatch"),
        pytest.param((7, 2, 3), (7, 3, 2), id="the batch is past a dispatch"),
    ],
)
def test_each_axis_is_split(a_shape, b_shape):
    random = np.random.default_rng(0)
    a, b = random_array(random, a_shape, np.uint8), random_array(random, b_shape, np.uint8)
    options = {"a_zero_point": np.arange(a_shape[-2]), "b_zero_point": np.arange(b_shape[-1])}
    assert gpu.explain(a, b, **options).dispatches > 1
    assert_same(gpu.matmul(gpu.array(a), gpu.array(b), **options), exact_sums(a, b, **options), np.int32)
    if b.ndim == 2 and len(a) == 2:
        assert_same(gpu.prepare(b, **options)(a), exact_sums(a, b, **options), np.int32)


@on_a_small_device
def test_explain_counts_the_dispatches(small_device, monkeypatch):
    a, b = np.ones((3, 70), np.int8), np.ones((70, 70), np.int8)
    calls = []
    monkeypatch.setattr(small_device, "dispatch", lambda dispatch, _: calls.append(dispatch))
    gpu.matmul(a, b)
    assert len(calls) == gpu.explain(a, b).dispatches > 2


@on_a_small_device
def test_an_overflow_in_the_last_block_is_found():
    with pytest.raises(OverflowError, match="int32"):
        gpu.matmul(np.int8([1]), np.ones((1, 999), np.int8), bias=[0] * 998 + [2**31 - 1])


@on_a_small_device
@pytest.mark.parametrize(
    ("name", "attempt"),
    [
        ("a", lambda big: gpu.matmul(big, big[0])),
        ("b", lambda big: gpu.matmul(big[0], big)),
        ("b", lambda big: gpu.explain(big[0], Spec(big.shape, big.dtype))),
        ("b", gpu.prepare),
        ("x", gpu.array),
        ("the result", lambda big: gpu.matmul(big[:, :1], big[:1])),
    ],
)
def test_what_no_buffer_holds_is_refused(name, attempt):
    with pytest.raises(ValueError, match=rf"^{name} of shape \(600, 600\) needs 1440000 .* max-buffer-size of 1048576"):
        attempt(np.zeros((600, 600), np.float32))


@pytest.mark.usefixtures("wgpu_device")
def test_a_batch_past_the_real_dispatch_limit():
    a, b = random_array(np.random.default_rng(0), (2, 66_000, 1, 1), np.int8)
    assert_same(gpu.matmul(a, b), a.astype(int) * b, np.int32)
