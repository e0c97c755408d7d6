"""Prepared layers as objects: overrides, ownership of their arguments, and pickling."""

import copy
import gc
import pickle
import weakref

import numpy as np
import oracle
import pytest
from draws import Draw

import lowp
from lowp._cpu import kernels

A = Draw(1).eight_bit((5, 37), np.uint8)


def _product(draw, k=37):
    a, b = draw.eight_bit((5, k)), draw.eight_bit((k, 19))
    options = {"a_zero_point": np.arange(5), "b_zero_point": np.arange(19), "bias": np.arange(19)}
    return lowp.prepare, oracle.matmul, a, b, options | {"output": lowp.Dequantize(draw.fractions((19,)))}


def _deep_product(draw):
    return _product(draw, k=8203)


def _convolution(draw, groups=2, channels=3):
    x, w = draw.eight_bit((1, 7, 6, groups * channels)), draw.eight_bit((8, 3, 2, channels))
    options = {
        "stride": (2, 1),
        "dilation": (1, 2),
        "padding": draw.choice(("same", ((0, 1), (2, 3)))),
        "groups": groups,
    }
    return lowp.prepare_conv2d, oracle.conv2d, x, w, options | {"x_zero_point": 9, "w_zero_point": np.arange(8)}


def _depthwise(draw):
    return _convolution(draw, groups=8, channels=1)


def _dense(draw):
    return lowp.Dense, oracle.dense, draw.fractions((5, 37)), draw.fractions((37, 19)), {"bias": draw.fractions((19,))}


EACH_LAYER = pytest.mark.parametrize("example", [_product, _deep_product, _convolution, _depthwise, _dense])


@EACH_LAYER
def test_a_layer_keeps_a_copy_of_its_arguments(example):
    prepare, reference, x, w, options = example(Draw(0))
    layer, expected = prepare(w, **options), reference(x, w, **options)
    for array in (w, *options.values()):
        if isinstance(array, np.ndarray):
            array[...] = 0
    oracle.assert_same(layer(x), expected)
    oracle.assert_same(pickle.loads(pickle.dumps(layer))(x), expected)


@EACH_LAYER
def test_a_pickle_loads_on_a_cpu_without_its_kernel(kernel, example, monkeypatch):
    for seed in range(4):
        prepare, reference, x, w, options = example(Draw(seed))
        pickled = pickle.dumps(prepare(w, **options, **({} if prepare is lowp.Dense else {"kernel": kernel})))
        with monkeypatch.context() as patch:
            patch.delenv("LOWP_KERNEL")
            patch.setattr(kernels, "usable", lambda: {"portable": kernels.TABLE[-1]})
            oracle.assert_same(pickle.loads(pickled)(x), reference(x, w, **options))


@pytest.mark.parametrize(("k", "n"), [(0, 3), (3, 0), (1, 1)])
def test_the_smallest_layers_pickle(k, n):
    for layer, dtype in (
        (lowp.prepare(np.ones((k, n), np.int8)), np.int8),
        (lowp.Dense(np.ones((k, n)), [2] * n), float),
    ):
        x = np.ones((2, k), dtype)
        oracle.assert_same(pickle.loads(pickle.dumps(layer))(x), layer(x))


@EACH_LAYER
def test_a_layer_is_immutable_and_holds_on_to_no_array(example):
    prepare, _, x, w, options = example(Draw(0))
    layer = prepare(w, **options)
    assert copy.deepcopy(layer) is layer
    with pytest.raises(AttributeError):
        layer.bias = 0
    arrays = [weakref.ref(array) for array in (x, w, layer(x))]
    del x, w
    gc.collect()
    assert [array() for array in arrays] == [None] * 3


def test_nbytes_is_about_a_byte_a_weight(kernel):
    assert 512**2 <= lowp.prepare(np.zeros((512, 512), np.int8)).nbytes < 1.1 * 512**2
    assert 512**2 <= lowp.Dense(np.zeros((512, 512))).nbytes < 1.1 * 512**2


def test_overrides_last_for_one_call(kernel):
    b, scales = Draw(2).eight_bit((37, 5)), np.float32([1, 2, 3, 4, 5])
    own = {"a_zero_point": 7, "b_zero_point": -2, "bias": np.arange(5), "output": lowp.Dequantize(0.5, row_scale=3)}
    layer = lowp.prepare(b, **own)
    for overrides, equivalent in (
        ({"a_zero_point": 0}, {"a_zero_point": 0}),
        ({"a_zero_point": [1, 2, 3, 4, -30000]}, {"a_zero_point": [1, 2, 3, 4, -30000]}),
        ({"output": lowp.Accumulator()}, {"output": lowp.Accumulator()}),
        ({"row_scale": scales}, {"output": lowp.Dequantize(0.5, row_scale=scales)}),
        ({"row_scale": 0, "output": lowp.Dequantize(scales)}, {"output": lowp.Dequantize(scales, row_scale=0)}),
    ):
        oracle.assert_same(layer(A, **overrides), oracle.matmul(A, b, **own | equivalent))
        oracle.assert_same(layer(A), oracle.matmul(A, b, **own))
