"""A bad argument gets a TypeError or ValueError that names it, before `out` is touched."""

import re

import numpy as np
import pytest

import lowp
from lowp import Accumulator, Dequantize, FixedPoint, FloatScale, IntegerScale

A, B = np.ones((2, 3), np.uint8), np.ones((3, 4), np.int8)
X, W = np.ones((1, 4, 4, 2), np.uint8), np.ones((4, 3, 3, 2), np.int8)


def cases(*rows):
    """Each row is an error, and the arguments that replace good ones. The message must name the first."""
    return pytest.mark.parametrize(
        ("error", "bad"), rows, ids=[f"{i}-{next(iter(row[1]))}" for i, row in enumerate(rows)]
    )


def refusal(function, good, error, bad):
    out = good.get("out", np.zeros(0))
    with pytest.raises(error) as caught:
        function(**good | bad)
    assert re.search(rf"\b{next(iter(bad))}\b(?! (scalar|NumPy|pair|rect))", str(caught.value))
    assert not out.any()
    return str(caught.value)


@cases(
    (TypeError, {"a": A.astype(np.float32)}),
    (TypeError, {"a": A.tolist()}),
    (TypeError, {"a": None}),
    (TypeError, {"b": B.astype(bool)}),
    (TypeError, {"b": B.astype(np.int16)}),
    (ValueError, {"a": [[1], [2, 3]]}),
    (ValueError, {"a": np.uint8(1)}),
    (ValueError, {"b": np.int8(1)}),
    (ValueError, {"b": B.T}),
    (ValueError, {"b": np.stack([B] * 3), "a": np.stack([A] * 2)}),
    (TypeError, {"a_zero_point": 0.0}),
    (TypeError, {"a_zero_point": None}),
    (TypeError, {"b_zero_point": "1"}),
    (ValueError, {"a_zero_point": 32768}),
    (ValueError, {"a_zero_point": [1, 2**70]}),
    (ValueError, {"a_zero_point": np.uint64(2**64 - 1)}),
    (ValueError, {"a_zero_point": [1, 2, 3]}),
    (ValueError, {"a_zero_point": [[1, 2]]}),
    (ValueError, {"a_zero_point": np.ones((5, 2, 1), int)}),
    (ValueError, {"b_zero_point": -32769}),
    (ValueError, {"b_zero_point": [[1]] * 4}),
    (ValueError, {"b_zero_point": []}),
    (TypeError, {"bias": np.ones(4)}),
    (ValueError, {"bias": [0, 0, 0, 2**31]}),
    (ValueError, {"bias": [1, 2]}),
    (TypeError, {"output": Accumulator}),
    (TypeError, {"output": None}),
    (TypeError, {"output": np.ones(4)}),
    (ValueError, {"output": FixedPoint([1, 2], 0, dtype=np.int32)}),
    (ValueError, {"output": Dequantize(1, float_bias=[1, 2])}),
    (TypeError, {"out": np.zeros((2, 4), np.int64)}),
    (TypeError, {"out": [[0] * 4] * 2}),
    (ValueError, {"out": np.zeros((1, 2, 4), np.int32)}),
    (ValueError, {"out": np.broadcast_to(np.int32(0), (2, 4))}),
    (ValueError, {"kernel": "abacus"}),
    (TypeError, {"kernel": 2}),
)
def test_matmul_and_explain(error, bad):
    lowp.matmul(A, B)  # a remembered call must not change the outcome
    good = {"a": A, "b": B, "out": np.zeros((2, 4), np.int32)}
    assert refusal(lowp.matmul, good, error, bad) == refusal(lowp.explain, good, error, bad)


@cases(
    (ValueError, {"b": B[0]}),
    (ValueError, {"b": B[None]}),
    (TypeError, {"b": B.astype(float)}),
    (ValueError, {"a_zero_point": [[1, 2]]}),
    (ValueError, {"b_zero_point": [1, 2]}),
    (ValueError, {"output": FloatScale([1, 2])}),
    (ValueError, {"kernel": ""}),
)
def test_prepare(error, bad):
    refusal(lowp.prepare, {"b": B}, error, bad)


@cases(
    (ValueError, {"a": A.T}),
    (ValueError, {"a_zero_point": [1, 2, 3]}),
    (TypeError, {"output": "int8"}),
    (ValueError, {"row_scale": 1, "output": Accumulator()}),
    (ValueError, {"row_scale": [1, 2, 3, 4]}),
    (ValueError, {"row_scale": [1, np.nan]}),
    (ValueError, {"row_scale": -1}),
)
def test_calling_a_layer(error, bad):
    refusal(lowp.prepare(B, output=Dequantize(1)), {"a": A, "out": np.zeros((2, 4), np.float32)}, error, bad)


@cases(
    (TypeError, {"x": X.astype(float)}),
    (ValueError, {"x": X[0]}),
    (ValueError, {"x": X[..., :1]}),
    (ValueError, {"x": X[:, :2]}),
    (TypeError, {"w": W.astype(int)}),
    (ValueError, {"w": W[0]}),
    (ValueError, {"w": W[:, :0]}),
    (ValueError, {"stride": 0}),
    (ValueError, {"stride": (1, 1, 1)}),
    (TypeError, {"dilation": 1.5}),
    (ValueError, {"padding": -1}),
    (ValueError, {"padding": (1, 1, 1, 1)}),
    (ValueError, {"padding": ((1, 1), 1)}),
    (ValueError, {"padding": "full"}),
    (ValueError, {"groups": 3}),
    (ValueError, {"groups": 2}),
    (ValueError, {"groups": 0}),
    (ValueError, {"x_zero_point": [1, 2]}),
    (ValueError, {"w_zero_point": [1, 2]}),
    (ValueError, {"bias": [1, 2]}),
    (ValueError, {"output": Dequantize(1, row_scale=[1, 2])}),
    (ValueError, {"out": np.zeros((1, 4, 4, 4), np.int32)}),
)
def test_conv2d(error, bad):
    refusal(lowp.conv2d, {"x": X, "w": W, "out": np.zeros((1, 2, 2, 4), np.int32)}, error, bad)


@cases(
    (TypeError, {"acc": np.ones((2, 4), np.int16)}),
    (ValueError, {"row_sums": None}),
    (ValueError, {"row_sums": [1, 2, 3, 4]}),
    (TypeError, {"row_sums": [1.0, 2.0]}),
    (ValueError, {"column_sums": None}),
    (ValueError, {"column_sums": [1]}),
    (ValueError, {"depth": None}),
    (ValueError, {"depth": -1}),
    (TypeError, {"output": None}),
)
def test_requantize(error, bad):
    good = {"acc": np.ones((2, 4), np.int32), "output": Accumulator(), "out": np.zeros((2, 4), np.int32)}
    good |= {"a_zero_point": 1, "b_zero_point": 1, "row_sums": [1, 2], "column_sums": [1, 2, 3, 4], "depth": 3}
    refusal(lowp.requantize, good, error, bad)


@cases((TypeError, {"b": B.astype(int)}), (ValueError, {"b": np.int8(1)}), (TypeError, {"dtype": np.int16}))
def test_sums(error, bad):
    refusal(lowp.column_sums, {"b": B}, error, bad)


@cases(
    (ValueError, {"multiplier": 2**31}),
    (ValueError, {"multiplier": -1}),
    (ValueError, {"multiplier": [[1, 2]]}),
    (TypeError, {"multiplier": 0.5}),
    (ValueError, {"right_shift": 32}),
    (ValueError, {"right_shift": -31}),
    (TypeError, {"dtype": np.int64}),
    (TypeError, {"dtype": "byte-sized"}),
    (ValueError, {"rounding": "even"}),
    (ValueError, {"clamp": (2, 1)}),
    (ValueError, {"clamp": (1, 2, 3)}),
    (TypeError, {"clamp": 6}),
    (TypeError, {"clamp": (0, 0.5)}),
)
@pytest.mark.parametrize("stage", [FixedPoint, IntegerScale])
def test_integer_stages(stage, error, bad):
    refusal(stage, {"multiplier": 1, "right_shift": 0}, error, bad)


@cases(
    *((ValueError, {"scale": scale}) for scale in (-1, np.nan, [1, np.inf], 1e39, [[1, 2]])), (TypeError, {"scale": 1j})
)
@pytest.mark.parametrize("stage", [FloatScale, Dequantize, FixedPoint.from_scale])
def test_scales(stage, error, bad):
    refusal(stage, {}, error, bad)


@pytest.mark.parametrize(
    ("stage", "good", "bad"),
    [
        (FloatScale, {"scale": 1}, {"zero_point": 2**15}),
        (FloatScale, {"scale": 1, "dtype": np.uint8}, {"zero_point": -(2**15) - 1}),
        (FixedPoint, {"multiplier": 1, "right_shift": 0}, {"zero_point": [1, 2]}),
        (IntegerScale, {"multiplier": 1}, {"right_shift": -1}),
        (IntegerScale, {"multiplier": 1, "right_shift": 0}, {"offset": 2**31}),
        (Dequantize, {"scale": 1}, {"row_scale": [[1, 2]]}),
        (Dequantize, {"scale": 1}, {"float_bias": np.nan}),
        (Dequantize, {"scale": 1}, {"clamp": (np.nan, None)}),
    ],
)
def test_parameters_of_one_stage(stage, good, bad):
    refusal(stage, good, ValueError, bad)


@cases(
    (ValueError, {"x": [1, np.nan]}),
    (ValueError, {"x": [-np.inf]}),
    (TypeError, {"x": ["1"]}),
    (TypeError, {"dtype": np.int16}),
    (ValueError, {"axis": 2}),
    (TypeError, {"symmetric": "no"}),
    (ValueError, {"scale": 0}),
    (ValueError, {"scale": [1, 2]}),
    (ValueError, {"scale": [1, 2], "axis": 1}),
    (ValueError, {"zero_point": 1}),
    (ValueError, {"zero_point": 128, "scale": 1}),
)
def test_quantize(error, bad):
    refusal(lowp.quantize, {"x": np.ones((2, 3))}, error, bad)


@cases(
    (TypeError, {"w": B}),
    (ValueError, {"w": np.ones(3)}),
    (ValueError, {"w": np.full((3, 4), np.nan)}),
    (ValueError, {"bias": np.ones(3)}),
    (ValueError, {"bias": np.full(4, np.inf)}),
    (TypeError, {"x": A}),
    (ValueError, {"x": np.ones((3, 2))}),
    (ValueError, {"x": 1.0}),
)
def test_dense(error, bad):
    refusal(lambda x, **weights: lowp.Dense(**weights)(x), {"x": np.ones(3), "w": np.ones((3, 4))}, error, bad)


def test_a_bad_kernel_in_the_environment_is_named_with_the_choices(monkeypatch):
    lowp.matmul(A, B)
    monkeypatch.setenv("LOWP_KERNEL", "abacus")
    with pytest.raises(ValueError, match=r"LOWP_KERNEL.*'portable'.*'abacus'"):
        lowp.matmul(A, B)
    assert lowp.explain(A, B, kernel="portable").kernel == "portable"


@pytest.mark.parametrize("dtype", ["int7", "i4,,", ("i4", -1)])
def test_what_numpy_cannot_read_as_a_dtype(dtype):
    for build in Accumulator, lambda dtype: lowp.Spec((2, 3), dtype):
        refusal(build, {}, TypeError, {"dtype": dtype})
