"""Each operator, planned once with symbolic sizes, against the int64 oracle or NumPy at many other sizes."""

import sys

import numpy as np
import oracle
import problems
import pytest
from child import in_child
from draws import Draw
from guards import GuardedPolicy

import lowp
from lowp._cpu import memory
from lowp._graph import build
from lowp._graph.model import Model
from lowp._graph.sizes import Trace
from lowp._graph.tensor import constant, placeholder

STAGE = lowp.FloatScale(2**-9, zero_point=3, dtype=np.int8)
# Filters, and keywords that lead to each algorithm.
CONVOLUTIONS = {
    "pointwise": ((70, 1, 1, 64), {}),
    "strided pointwise": ((20, 1, 1, 24), {"stride": 2}),
    "first layer": ((32, 5, 5, 3), {"stride": 2, "padding": "same"}),
    "winograd": ((128, 3, 3, 128), {"padding": 1}),
    "grouped": ((24, 3, 2, 6), {"groups": 4, "dilation": (2, 1), "padding": ((2, 2), (0, 1))}),
    "depthwise": ((40, 3, 3, 1), {"groups": 40, "stride": 2, "padding": "same"}),
    "gathered": ((200, 2, 3, 64), {"stride": (1, 3), "padding": "same"}),
}


def codes(rng, shape, dtype=np.int8):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def symbols(**values):
    trace = Trace()
    return trace, *map(trace.symbol, values, values.values())


def check_convolution(name, sizes):
    rng, (shape, geometry) = np.random.default_rng(1), CONVOLUTIONS[name]
    trace, *open_sizes = symbols(batch=1, height=12, width=13)
    x = placeholder("x", [*open_sizes, shape[3] * geometry.get("groups", 1)], np.uint8)
    w, terms = codes(rng, shape) // 4, {"x_zero_point": 100, "output": STAGE, **geometry}
    model = Model([x], [build.convolution(x, constant(w), **terms)], trace)
    for size in sizes:
        images = codes(rng, (*size, x.shape[3]), np.uint8)
        oracle.assert_same(model.run(images)[0], oracle.conv2d(images, w, **terms))
    return model


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(kernel, machine, name):
    machine(3)
    model = check_convolution(name, [(1, 12, 13), (1, 9, 22), (2, 11, 14), (3, 16, 10), (1, 61, 2), (1, 14, 12)])
    assert len(model._plans) <= 1 + (kernel.startswith("amx") and name in ("winograd", "gathered"))
    check_convolution(name, [(1, 1, 1), (0, 4, 4), (1, 2, 3), (1, 1, 130)])


def check_random_layer(draw):
    """Any convolution or product with constant weights, at the size that it is traced with and then at two others."""
    groups, inputs, outputs = draw.choice(
        [(1, draw.size(70), draw.size(70)), (draw.choice((2, 12)), draw.size(9), draw.size(20)), (draw.size(70), 1, 1)]
    )
    groups, inputs, outputs = max(groups, 1), max(inputs, 1), max(outputs, 1)
    window, image, geometry = problems._geometry(draw)
    dtype, n, is_product = draw.activations(()).dtype.newbyteorder("="), groups * outputs, draw.chance(0.3)
    shapes = [(draw.size(3), *(side + extra * draw.size(20) for side in image), groups * inputs) for extra in (0, 1, 1)]
    draw.shuffle(shapes)
    trace, *sizes = symbols(**dict(zip(("batch", "height", "width"), shapes[0], strict=False)))
    w = draw.eight_bit((groups * inputs, n) if is_product else (n, *window, inputs))
    names = ("a_zero_point", "b_zero_point") if is_product else ("x_zero_point", "w_zero_point")
    terms = dict(zip(names, (draw.zero_point(dtype), draw.zero_point(w.dtype, [(n,)])), strict=True))
    terms |= {"bias": draw.bias(n, dtype)} | ({} if is_product else geometry | {"groups": groups})
    arrays = [draw.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape).astype(dtype) for shape in shapes]
    define, layer = (oracle.matmul, build.product) if is_product else (oracle.conv2d, build.convolution)
    sums = [define(x, w, **terms, output=lowp.Accumulator(np.int64)) for x in arrays]
    stage, x = draw.stage(sums[0]), placeholder("x", [*sizes, groups * inputs], dtype)
    model = Model([x], [layer(x, constant(w), **terms, output=stage)], trace)
    for array, exact in zip(arrays, sums, strict=True):
        try:
            expected = oracle.staged(exact, stage)
        except OverflowError:
            with pytest.raises(OverflowError):
                model.run(array)
        else:
            oracle.assert_same(model.run(array)[0], expected)


def test_random_layers(kernel, machine):
    for seed in range(24):
        machine(1 + seed % 3)
        check_random_layer(Draw(seed))


def check_products(sizes, first):
    """As in attention, where both operands come with the run and every size changes."""
    rng = np.random.default_rng(2)
    trace, batch, m, k, n = symbols(**dict(zip(("batch", "m", "k", "n"), first, strict=True)))
    a, b = placeholder("a", [batch, m, k], np.uint8), placeholder("b", [batch, k, n], np.int8)
    terms, b_by_columns = {"a_zero_point": 7, "b_zero_point": -2}, placeholder("b", [batch, n, k], np.int8)
    outputs = [build.product(a, x, **terms) for x in (b, build.transpose(b_by_columns, (0, 2, 1)))]
    model = Model([a, b, b_by_columns], [*outputs, build.matmul(a.cast(np.float32), b.cast(np.float32))], trace)
    for batch, m, k, n in first, *sizes:
        left, right = codes(rng, (batch, m, k), np.uint8) // 4, codes(rng, (batch, k, n)) // 8
        *sums, floats = model.run(left, right, right.swapaxes(1, 2))
        for found in sums:
            oracle.assert_same(found, oracle.matmul(left, right, **terms))
        np.testing.assert_array_equal(floats, left.astype(np.int64) @ right)
    return model


def test_products(kernel, machine):
    machine(2)
    model = check_products([(2, 5 + n % 7, 17 + n, n) for n in range(5, 140, 9)], first=(3, 9, 20, 30))
    assert len(model._plans) == 1
    check_products(
        [(1, 1, 1, 1), (20, 2, 3, 2), (2, 1, 70, 200), (1, 3, 0, 4), (0, 3, 4, 5), (1, 6, 9000, 7)], (1,) * 4
    )


def test_a_symbolic_batch_of_one_broadcasts():
    trace, rows, planes, batch = symbols(rows=1, planes=1, batch=3)
    a, b = placeholder("a", [rows, planes, 2, 4], np.float32), placeholder("b", [batch, 4, 5], np.float32)
    model = Model([a, b], [build.matmul(build.reshape(a, [-1, 2, 4]), b)], trace)
    left, right = np.arange(8, dtype="f").reshape(1, 1, 2, 4), np.arange(80, dtype="f").reshape(4, 4, 5)
    np.testing.assert_array_equal(model.run(left, right)[0], left[0] @ right)


def check_block_product(counts):
    rng, (trace, m) = np.random.default_rng(3), symbols(m=1)
    weights = lowp.BlockWeights(codes(rng, (96, 150)) // 16, rng.random((3, 150), np.float32), block_size=32)
    x, layer = placeholder("x", [m, 96], np.float32), lowp.Dense(weights)
    model = Model([x], [build.block_product(x, weights._arrays)], trace)
    for count in counts:
        rows = rng.normal(size=(count, 96)).astype(np.float32)
        np.testing.assert_array_equal(model.run(rows)[0], layer(rows))
    return model


def test_block_products(kernel, machine):
    machine(2)
    assert len(check_block_product([1, 2, 5, 6, 7, 29, 64, 301])._plans) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("end", ["first", "last"])
@in_child
def test_nothing_outside_a_buffer_is_touched(end):
    memory.policy = GuardedPolicy(end)
    for name in CONVOLUTIONS:
        check_convolution(name, [(1, 12, 13), (2, 5, 19)])
    check_products([(2, 7, 33, 70), (1, 1, 65, 3)], first=(3, 9, 20, 30))
    check_block_product([1, 7, 40])
