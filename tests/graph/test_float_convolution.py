"""Float convolutions: native code against the definition, and the definition against sums in float64."""

import sys

import numpy as np
import problems
import pytest
from child import in_child
from draws import Draw
from guards import GuardedPolicy

from lowp._cpu import memory
from lowp._graph import build, reference
from lowp._graph.model import Model
from lowp._graph.operators.float_convolution import float_convolution
from lowp._graph.operators.float_layer import FloatLayer, with_weights_packed
from lowp._graph.sizes import Trace
from lowp._graph.tensor import constant, placeholder

CASES = {
    "pointwise": ((70, 1, 1, 9), {"bounds": (0, 1.5)}),
    "first layer": ((32, 3, 3, 3), {"stride": 2, "padding": "same", "is_fused": False}),
    "grouped": ((20, 3, 2, 6), {"groups": 4, "dilation": (2, 1), "padding": ((2, 2), (0, 1))}),
    "depthwise": ((83, 3, 3, 1), {"groups": 83, "stride": (1, 2), "padding": 1}),
    "multiplied": ((6, 1, 3, 1), {"groups": 3, "padding": 2}),
    "sliced by taps": ((66, 3, 3, 120), {"padding": 1, "stride": 5}),
    "sliced by channels": ((66, 1, 2, 2100), {"padding": 1, "stride": 9}),
}


def in_float64(x, w, bias, window, groups, bounds):
    padded = np.pad(x.astype(float), [(0, 0), *window.padding, (0, 0)])
    spans = [window.extent(axis, 1) for axis in (0, 1)]
    views = np.lib.stride_tricks.sliding_window_view(padded, spans, (1, 2))
    views = views[:, :: window.stride[0], :: window.stride[1], :, :: window.dilation[0], :: window.dilation[1]]
    pairs = zip(np.split(views, groups, 3), np.split(w, groups), strict=True)
    return np.clip(np.concatenate([np.einsum("byxcij,nijc->byxn", *pair) for pair in pairs], 3) + bias, *bounds)


def check(shape, terms, sizes, traced=(2, 7, 8)):
    rng, trace = np.random.default_rng(0), Trace()
    names, groups = ("batch", "height", "width"), terms.get("groups", 1)
    x = placeholder("x", [*map(trace.symbol, names, traced), shape[3] * groups], np.float32)
    w, bias = rng.standard_normal(shape, np.float32), rng.standard_normal(shape[0], np.float32)
    y = float_convolution(x, w, bias, **terms)
    model = Model([x], [y], trace)
    for size in sizes:
        images, bindings = rng.standard_normal((*size, x.shape[3]), np.float32), dict(zip(names, size, strict=True))
        (found,) = model.run(images)
        fixed = float_convolution(source := placeholder("x", images.shape, np.float32), w, bias, **terms)
        np.testing.assert_array_equal(found, reference.run([fixed], {source: images}, bindings)[0], strict=True)
        np.testing.assert_allclose(found, in_float64(images, w, bias, fixed.op.window, groups, y.op.bounds), atol=1e-3)
    return model


@pytest.mark.parametrize("name", CASES)
def test_one_plan_gives_the_definitions_bits_at_every_size(kernel, machine, name):
    machine(3)
    assert len(check(*CASES[name], [(2, 7, 8), (1, 13, 21), (3, 2, 3)])._plans) == 1
    check(*CASES[name], [(1, 1, 1), (0, 4, 4)])


def check_random_float_convolution(draw):
    dense = 1, 1 + draw.size(40), 1 + draw.size(70)
    grouped = draw.choice((2, 5)), 1 + draw.size(9), 1 + draw.size(20)
    depthwise = 1 + draw.size(70), 1, 1
    groups, inputs, outputs = draw.choice((dense, grouped, depthwise))
    window, image, geometry = problems._geometry(draw)
    sizes = [(draw.size(2), *(side + draw.size(9) for side in image)) for _ in range(3)]
    terms = geometry | {"groups": groups, "is_fused": draw.chance(0.7)}
    check((groups * outputs, *window, inputs), terms, sizes, traced=sizes[0])


def test_random_convolutions(machine):
    for seed in range(9):
        machine(1 + seed % 3)
        check_random_float_convolution(Draw(seed))


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("end", ["first", "last"])
@in_child
def test_nothing_outside_a_buffer_is_touched(end):
    memory.policy = GuardedPolicy(end)
    for name in CASES:
        check(*CASES[name], [(2, 7, 8), (1, 1, 1)])


@pytest.mark.parametrize("name", ["pointwise", "grouped", "depthwise", "sliced by taps"])
def test_it_takes_in_the_pad_before_it_and_the_map_after_it(machine, name):
    machine(3)
    rng, (shape, terms) = np.random.default_rng(2), CASES[name]
    x = placeholder("x", (2, 17, 12, shape[3] * terms.get("groups", 1)), np.float32)
    padded = build.pad(x, [(0, 0), (1, 0), (2, 3), (0, 0)], 0)
    y = float_convolution(padded, rng.standard_normal(shape, np.float32), **terms)
    shortcut = placeholder("shortcut", y.shape, np.float32)
    model, feeds = Model([x, shortcut], [z := abs(y + shortcut)]), {}
    for source in x, shortcut:
        feeds[source] = rng.standard_normal(source.shape, np.float32)
    np.testing.assert_array_equal(model.run(*feeds.values())[0], reference.run([z], feeds, {})[0])
    assert len(model.explain(*feeds.values())) == 1


@pytest.mark.parametrize("leading", [(), (2,), (2, 1, 3)], ids=str)
def test_a_product_by_large_weights_is_packed_and_keeps_its_bits(kernel, machine, leading):
    machine(3)
    rng, trace = np.random.default_rng(3), Trace()
    w = rng.standard_normal((2700, 50), np.float32)
    w[:, 0] = -(2.0**-100)
    x = placeholder("x", (*leading, len(w), trace.symbol("rows", 5)), np.float32)
    transposed = build.transpose(x, (*range(len(leading)), x.ndim - 1, x.ndim - 2))
    model = Model([x], [y := build.matmul(transposed, constant(w))], trace)
    assert isinstance(with_weights_packed(y).inputs[0].op, FloatLayer)
    for rows in 7, 1, 0:
        columns = rng.standard_normal((*leading, len(w), rows), np.float32)
        if rows == 7:  # results of -0.0, NaN and infinity
            columns[..., 0], columns[..., 0, 1], columns[..., 0, 2] = 2.0**-100, np.nan, np.inf
        (found,), (defined,) = model.run(columns), reference.run([y], {x: columns}, {"rows": rows})
        np.testing.assert_array_equal(found, defined, strict=True)
        np.testing.assert_array_equal(np.signbit(found[defined == 0]), np.signbit(defined[defined == 0]))
