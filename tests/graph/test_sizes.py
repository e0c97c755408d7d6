"""Symbolic sizes: a graph is reused for exactly the shapes that keep what its builder relied on."""

import numpy as np
import pytest

from lowp._graph import build, functions
from lowp._graph.model import Model
from lowp._graph.sizes import Trace, resolve
from lowp._graph.tensor import placeholder


def test_products_and_exact_quotients_stay_symbolic_inside_object_arrays():
    trace = Trace()
    shape = np.array([trace.symbol("batch", 2), trace.symbol("length", 5), 12], object)
    sizes = [shape.prod() // (shape[0] * 4), *(np.int64(2) * shape[:2] + 0), shape[1] - shape[1], shape.prod() % 3]
    assert resolve(sizes, {"batch": 3, "length": 7}) == (21, 6, 14, 0, 0)
    assert trace.holds({"batch": 3, "length": 7})


@pytest.mark.parametrize(
    ("use", "value", "holds_for"),
    [
        (lambda n: n < 7, True, range(7)),
        (lambda n: 2 * n == 6, False, [0, 1, 2, 4, 5, 6, 7, 8]),
        (bool, True, range(1, 9)),
        (lambda n: n + 1, 6, [5]),
        (lambda n: 7 - n, 2, [5]),
        (lambda n: n // 2, 2, [5]),
        (lambda n: n * 0.5, 2.5, [5]),
        (lambda n: len(range(n)), 5, [5]),
    ],
)
def test_what_a_builder_learns_is_guarded(use, value, holds_for):
    trace = Trace()
    assert use(trace.symbol("n", 5)) == value
    assert [n for n in range(9) if trace.holds({"n": n})] == list(holds_for)


def test_a_graph_traced_on_one_element_serves_other_shapes():
    trace = Trace()
    batch, length = trace.symbol("batch", 1), trace.symbol("length", 1)
    x = placeholder("x", (batch, length, 4), np.float32)
    heads = build.transpose(build.reshape(x, (batch, -1, 2, 2)), (0, 2, 3, 1))
    model = Model([x], [functions.mean(heads * functions.arange(length, np.float32), [3])], trace)
    values = np.arange(3 * 8 * 4, dtype=np.float32).reshape(3, 8, 4)
    expected = (values * np.arange(8)[:, None]).mean(1).reshape(3, 2, 2, 1)
    np.testing.assert_array_equal(model.run(values)[0], expected)
    too_long = np.zeros((1, 5000, 4), np.float32)  # for the constant behind `arange`
    assert not any(map(model.accepts, [too_long, values[..., :3], values.astype(np.int32)]))
