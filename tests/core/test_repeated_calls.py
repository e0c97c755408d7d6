"""lowp remembers calls to skip their checks. What came before must never change a result or hide an error."""

import numpy as np
import oracle
import pytest
from draws import Draw, with_strides

import lowp

A, B = Draw(1).eight_bit((8, 8), np.uint8), Draw(2).eight_bit((8, 8), np.int8)
W = B.reshape(8, 1, 1, 8)
FUNCTIONS = {
    "matmul": lambda: (lambda a, out=None: lowp.matmul(a, B, out=out), lambda a: oracle.matmul(a, B)),
    "layer": lambda: (lowp.prepare(B), lambda a: oracle.matmul(a, B)),
    "conv": lambda: (lowp.prepare_conv2d(W), lambda x: oracle.conv2d(x, W)),
    "depthwise": lambda: (lowp.prepare_conv2d(W[..., :1], groups=8), lambda x: oracle.conv2d(x, W[..., :1], groups=8)),
}
EACH_FUNCTION = pytest.mark.parametrize("name", FUNCTIONS)
X = A.reshape(2, 2, 2, 8)


@EACH_FUNCTION
def test_a_new_result_does_not_inherit_an_earlier_outs_layout(name):
    function, expected = FUNCTIONS[name]()
    for out in (np.zeros(X.shape, np.int32, order="F"), np.zeros(X.shape, np.dtype(np.int32).newbyteorder())):
        oracle.assert_same(function(X, out=out), expected(X))
        result = function(X)
        assert result.dtype.isnative
        oracle.assert_same(result, expected(X))


@EACH_FUNCTION
def test_any_sequence_of_layouts(name):
    (function, expected), draw = FUNCTIONS[name](), Draw(0)
    for _ in range(400):
        x, out = draw.operand((draw.choice((1, 2)), 2, 2, 8)), None
        if draw.chance(0.5):
            out = np.zeros(x.shape, np.int32)
            out, _ = with_strides(out, draw.strides(out, may_repeat=False))
        if draw.chance(0.05):
            lowp.set_num_threads(lowp.get_num_threads())
        oracle.assert_same(function(x, out=out), expected(x))


@EACH_FUNCTION
def test_results_are_new_arrays(name):
    function, _ = FUNCTIONS[name]()
    assert not np.shares_memory(function(X), function(X))


@EACH_FUNCTION
def test_a_good_call_does_not_excuse_a_bad_one(name):
    function, _ = FUNCTIONS[name]()
    out = np.zeros(X.shape, np.int32)
    for x, bad_out, error in (
        (X.view(bool), out, TypeError),
        (X[..., :7], out, ValueError),
        (X, out.view(np.float32), TypeError),
        (X, out[:1], ValueError),
        (X, np.broadcast_to(out, out.shape), ValueError),
        (X, out.tolist(), TypeError),
    ):
        function(X, out=out)
        with pytest.raises(error, match=r"^(a|x|out) "):
            function(x, out=bad_out)


def test_matmul_sees_arguments_that_changed_in_place():
    a, b = A.copy(), B.copy()
    terms = {name: np.arange(8) for name in ("a_zero_point", "b_zero_point", "bias")}
    for array in (a, b, *terms.values()):
        lowp.matmul(a, b, **terms)
        array[3] ^= 1
        oracle.assert_same(lowp.matmul(a, b, **terms), oracle.matmul(a, b, **terms))


def test_matmul_tells_similar_arguments_apart():
    a, b = np.stack([A] * 8), np.stack([B] * 8)
    bits = np.arange(-4, 4, dtype=np.int8)
    for options in (
        {},
        {"a_zero_point": 1},
        {"b_zero_point": 1},
        {"a_zero_point": bits},
        {"a_zero_point": bits.view(np.uint8)},
        {"a_zero_point": bits.view(np.uint8).reshape(8, 1, 1)},
        {"bias": bits.tolist()},
        {"bias": bits[::-1].tolist()},
        {"output": lowp.Dequantize(1, row_scale=bits + 4)},
        {"output": lowp.Dequantize(1, row_scale=(bits + 4).reshape(8, 1, 1))},
        {"output": lowp.Dequantize(bits + 4)},
    ):
        oracle.assert_same(lowp.matmul(a, b, **options), oracle.matmul(a, b, **options))


@pytest.mark.parametrize("impostor", [1.0, True, np.float32(1), np.True_], ids=repr)
def test_an_equal_value_of_the_wrong_type_is_still_refused(impostor):
    lowp.matmul(A, B, a_zero_point=1)
    with pytest.raises(TypeError, match="a_zero_point"):
        lowp.matmul(A, B, a_zero_point=impostor)


def test_a_call_with_separate_arrays_is_not_reused_for_overlapping_ones():
    a, stage = Draw(3).eight_bit((80, 80), np.uint8), lowp.FloatScale(2**-14, dtype=np.uint8)
    expected = oracle.matmul(a, a, output=stage)
    lowp.matmul(a, a, output=stage, out=np.empty_like(a))
    oracle.assert_same(lowp.matmul(a, a, output=stage, out=a), expected)


def test_nor_for_an_out_that_would_overwrite_rows_before_they_are_read():
    memory, b = Draw(3).eight_bit((4000, 64), np.uint8), Draw(4).eight_bit((64, 64), np.int8)
    a, out, stage = memory[:3000], memory[1000:], lowp.FloatScale(2**-10, dtype=np.uint8, zero_point=128)
    layer, expected = lowp.prepare(b, output=stage), oracle.matmul(a, b, output=stage)
    layer(a)
    oracle.assert_same(layer(a, out=out), expected)
