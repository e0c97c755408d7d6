"""A layer that runs the loop after it on each of its blocks, against the int64 oracle and NumPy."""

import sys

import numpy as np
import oracle
import pytest
from child import in_child
from guards import GuardedPolicy

import lowp
from lowp._cpu import memory
from lowp._graph import build
from lowp._graph.model import Model
from lowp._graph.sizes import Trace
from lowp._graph.tensor import constant, placeholder

STAGE = lowp.FloatScale(2**-9, zero_point=3, dtype=np.int8)


def codes(rng, shape, dtype=np.int8):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def added(y, other):
    """Running it twice on an element, or not at all, gives another result."""
    return ((y.cast(np.int32) * 3 + other.cast(np.int32)) >> 1).saturate(np.int8)


def expected_sum(y, other):
    return ((y.astype(np.int64) * 3 + other) >> 1).clip(-128, 127).astype(np.int8)


def launches(model):
    """Of its latest plan."""
    return len(model._plans.newest[0][1].plan.blame)


def residual_block(filters, sizes, **geometry):
    rng, trace = np.random.default_rng(1), Trace()
    open_sizes = list(map(trace.symbol, ("batch", "height", "width"), sizes[0]))
    channels, n = filters[3] * geometry.get("groups", 1), filters[0]
    x, shortcut = placeholder("x", [*open_sizes, channels], np.uint8), placeholder("s", [*open_sizes, n], np.int8)
    w, terms = codes(rng, filters) // 4, {"x_zero_point": 100, "output": STAGE, **geometry}
    model = Model([x, shortcut], [added(build.convolution(x, constant(w), **terms), shortcut)], trace)
    for size in sizes:
        images, other = codes(rng, (*size, channels), np.uint8), codes(rng, (*size, n))
        oracle.assert_same(model.run(images, other)[0], expected_sum(oracle.conv2d(images, w, **terms), other))
    return model


@pytest.mark.parametrize("threads", [1, 3])
def test_a_residual_add_is_one_launch_of_one_plan(kernel, machine, threads):
    machine(threads)
    model = residual_block((200, 1, 1, 64), [(1, 12, 13), (1, 9, 22), (2, 11, 14), (3, 16, 10)])
    assert len(model._plans) == 1
    assert launches(model) == 1
    residual_block((24, 1, 1, 64), [(1, 50, 41), (1, 1, 1), (0, 4, 4), (1, 2, 3)])


@pytest.mark.parametrize(("filters", "groups"), [((72, 3, 3, 64), 1), ((40, 3, 3, 1), 40), ((128, 1, 1, 64), 2)])
def test_after_any_algorithm(kernel, machine, filters, groups):
    machine(2)
    residual_block(filters, [(2, 15, 14), (3, 14, 16)], groups=groups, padding="same")


# What follows a product `y`, in the graph and in NumPy, and whether that is its sequel.
FOLLOWERS = {
    "a row": (lambda y, x: [added(y, x[0])], lambda y, x: [expected_sum(y, x[0])], True),
    "a column": (lambda y, x: [added(y, x[1])], lambda y, x: [expected_sum(y, x[1])], True),
    "a shared column": (lambda y, x: [added(y, x[2])], lambda y, x: [expected_sum(y, x[2])], False),
    "wider": (lambda y, x: [y.cast(np.float32) * 0.5], lambda y, x: [y * np.float32(0.5)], True),
    "two results": (lambda y, x: [-y, y + 1], lambda y, x: [-y, y + np.int8(1)], True),
    "kept too": (lambda y, x: [added(y, y), y], lambda y, x: [expected_sum(y, y), y], True),
    "its own transpose": (
        lambda y, x: [added(y, build.transpose(y, (0, 2, 1)))],
        lambda y, x: [expected_sum(y, y.swapaxes(1, 2))],
        False,
    ),
    "a reduction": (
        lambda y, x: [y - build.reduce("max", y, [1])],
        lambda y, x: [y - y.max(1, keepdims=True)],
        False,
    ),
}


def check_follower(name, a_dtype=np.uint8, b_is_late=False):
    rng, (in_graph, in_numpy, is_sequel) = np.random.default_rng(2), FOLLOWERS[name]
    left, right, other = codes(rng, (2, 70, 300), np.uint8).astype(a_dtype), codes(rng, (2, 300, 70)), codes(rng, 70)
    vectors = other, codes(rng, (2, 70, 1)), other[:, None]
    a, b = placeholder("a", left.shape, a_dtype), placeholder("b", right.shape, np.int8)
    terms = {"a_zero_point": 0 if a_dtype == np.int16 else 120, "output": STAGE}
    y = build.product(a, b if b_is_late else constant(right[0]), **terms)
    model = Model([a, b], in_graph(y, list(map(constant, vectors))))
    expected = in_numpy(oracle.matmul(left, right if b_is_late else right[0], **terms), vectors)
    for found, wanted in zip(model.run(left, right), expected, strict=True):
        oracle.assert_same(found, wanted)
    assert model.explain(left, right)[0].kernel.endswith("product and map") == is_sequel


@pytest.mark.parametrize("name", FOLLOWERS)
def test_what_follows_a_product(machine, name):
    machine(3)
    check_follower(name)


def test_after_a_batch_and_a_wide_product(kernel, machine):
    machine(3)
    check_follower("a row", b_is_late=True)
    check_follower("a column", a_dtype=np.int16)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("end", ["first", "last"])
@in_child
def test_nothing_outside_a_buffer_is_touched(end):
    memory.policy = GuardedPolicy(end)
    residual_block((70, 1, 1, 64), [(1, 12, 13), (2, 5, 19)])
    for name in FOLLOWERS:
        check_follower(name)
