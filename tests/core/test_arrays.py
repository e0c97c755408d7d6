"""The kinds of array that operands and `out` may be."""

import numpy as np
import oracle
import pytest
from draws import Draw
from hypothesis import given
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import lowp

A, B = Draw(1).eight_bit((70, 70), np.uint8), Draw(2).eight_bit((70, 70), np.int8)
EXPECTED = oracle.matmul(A, B)


@given(mutually_broadcastable_shapes(signature=np.matmul.signature, min_side=0, max_side=3, max_dims=3))
def test_shapes_follow_numpy(shapes):
    a, b = (Draw(0).eight_bit(shape) for shape in shapes.input_shapes)
    oracle.assert_same(lowp.matmul(a, b), np.asarray(np.matmul(a, b, dtype=np.int32)))
    assert lowp.explain(a, b).shape == shapes.result_shape


def test_zero_points_are_subtracted_along_rows_and_columns_of_square_operands():
    a, b = np.uint8([[3, 5], [20, 21]]), np.int8([[1, -4], [2, 0]])
    y = lowp.matmul(a, b, a_zero_point=[1, 20], b_zero_point=[0, -5], bias=[100, 0])
    assert y.tolist() == [[110, 22], [102, 5]]


def test_a_one_element_array_is_a_scalar():
    y = lowp.matmul(A, B, a_zero_point=np.uint8([[[3]]]), b_zero_point=[2], output=lowp.Dequantize([[0.5]]))
    oracle.assert_same(y, oracle.matmul(A, B, a_zero_point=3, b_zero_point=2, output=lowp.Dequantize(0.5)))


def test_memory_mapped_files(tmp_path):
    np.save(tmp_path / "a.npy", A)
    np.save(tmp_path / "b.npy", np.asfortranarray(B))
    a, b = (np.load(tmp_path / name, mmap_mode="r") for name in ("a.npy", "b.npy"))
    out = np.memmap(tmp_path / "y", np.int32, "w+", shape=EXPECTED.shape)
    assert lowp.matmul(a, b, out=out) is out
    oracle.assert_same(out, EXPECTED)
    oracle.assert_same(lowp.prepare(b)(a), EXPECTED)


class ArrayLike:
    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values


@pytest.mark.parametrize("wrap", [memoryview, list, ArrayLike, np.ma.array])
def test_anything_that_numpy_reads(wrap):
    oracle.assert_same(lowp.matmul(wrap(A), wrap(B)), EXPECTED)
    oracle.assert_same(lowp.prepare(wrap(B))(wrap(A)), EXPECTED)


def test_torch_tensors():
    torch = pytest.importorskip("torch")
    a, b = torch.from_numpy(A), torch.from_numpy(B.T.copy()).T
    y = lowp.matmul(a, b, a_zero_point=torch.tensor(3), bias=torch.arange(70))
    oracle.assert_same(y, oracle.matmul(A, B, a_zero_point=3, bias=np.arange(70)))
    with pytest.raises(TypeError, match=r"^x is a Tensor"):
        lowp.Dense(np.ones((2, 2)))(torch.ones(2, requires_grad=True))


def test_rows_a_power_of_two_apart(kernel):
    a, b = Draw(3).eight_bit((13, 4096), np.uint8)[:, :64], Draw(4).eight_bit((64, 1024), np.int8)
    oracle.assert_same(lowp.matmul(a, b), oracle.matmul(a, b))


def test_operands_whose_rows_overlap(kernel, machine):
    machine(3, 16 << 10)
    windows = np.lib.stride_tricks.sliding_window_view(Draw(5).eight_bit((400,)), 100)
    oracle.assert_same(lowp.matmul(windows, windows.T), oracle.matmul(windows, windows.T))


@pytest.mark.parametrize("view", [np.s_[:70], np.s_[69:139], np.s_[69::-1], np.s_[::2, ::-1]], ids=str)
@pytest.mark.parametrize("shared", ["a", "b", "prepared a"])
def test_out_may_overlap_an_operand(kernel, view, shared):
    canvas, stage = Draw(6).eight_bit((140, 70), np.int8), lowp.FloatScale(2**-10)
    a, b = (A, canvas[:70]) if shared == "b" else (canvas[:70], B)
    expected, out = oracle.matmul(a, b, output=stage), canvas[view]
    if shared == "prepared a":
        lowp.prepare(b, output=stage)(a, out=out)
    else:
        lowp.matmul(a, b, output=stage, out=out)
    oracle.assert_same(out, expected)


def test_out_may_hold_the_bias_or_the_raw_sums():
    out = EXPECTED.copy()
    oracle.assert_same(lowp.matmul(A, B, bias=out[0], out=out), EXPECTED + EXPECTED[0])
    out = EXPECTED.copy()
    oracle.assert_same(lowp.requantize(out.T, lowp.Accumulator(), out=out), EXPECTED.T)
