"""Symbolic sizes: a graph and its plan are reused for exactly the sizes that keep what their builders relied on."""

import itertools
import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lowp._graph import build, functions
from lowp._graph.model import Model
from lowp._graph.sizes import resolve
from lowp._graph.tensor import placeholder
from lowp._spec.symbols import Assumptions, Symbolic, Trace, equal, larger, near, smaller, where

SYMBOLS = "abc"
# Each is an operation on sizes, and the same on Python's integers.
OPERATIONS = [
    *((each, each) for each in (operator.add, operator.sub, operator.mul, operator.lt, operator.eq, operator.ne)),
    *((each, each) for each in (operator.floordiv, operator.mod) * 2),
    (smaller, min),
    (larger, max),
    (lambda x, y: where(x > y, x - 3, 2 * y), lambda x, y: x - 3 if x > y else 2 * y),
    (lambda x, y: (x > 2) & (y < 9) | (x == y), lambda x, y: (x > 2 and y < 9) or x == y),
]
formulas = st.recursive(
    st.sampled_from(SYMBOLS) | st.integers(-7, 12),
    lambda parts: st.tuples(st.sampled_from(OPERATIONS), parts, parts),
    max_leaves=9,
)
values = st.tuples(*[st.integers(0, 40)] * len(SYMBOLS))


def computed(formula, sizes, side):
    if isinstance(formula, tuple):
        return formula[0][side](*(computed(part, sizes, side) for part in formula[1:]))
    return sizes.get(formula, formula)


def holds(trace, **sizes):
    return Assumptions(trace, sizes).keeps(trace.first.guards)


@given(st.lists(formulas, min_size=12, max_size=12), values, st.lists(values, min_size=6, max_size=6))
def test_expressions_equal_integer_arithmetic_in_python_and_natively(some, first, others):
    trace, sizes = Trace(), []
    symbols = dict(zip(SYMBOLS, map(trace.symbol, SYMBOLS, first), strict=True))
    for formula in some:
        try:
            sizes.append((formula, computed(formula, symbols, 0)))
        except ZeroDivisionError:
            continue
    assert not trace.first.guards
    model = Model([], [functions.size_as_tensor(size, np.int64) for _, size in sizes], trace, [*symbols.values()])
    for numbers in first, *others:
        named = dict(zip(SYMBOLS, numbers, strict=True))
        for (formula, size), native in zip(sizes, model.run(*numbers), strict=True):
            try:
                expected = computed(formula, named, 1)
            except ZeroDivisionError:
                continue
            assert resolve([size], named)[0] == native == expected
            assert type(size) is not Symbolic or size.bounds[0] <= expected <= size.bounds[1]
    assert len(model._plans) == 1


@given(st.lists(st.tuples(formulas, formulas), min_size=1, max_size=4), formulas, st.tuples(*[st.integers(0, 3)] * 3))
def test_substitution_keeps_a_value_wherever_the_guards_hold(equations, formula, first):
    trace = Trace()
    symbols = dict(zip(SYMBOLS, map(trace.symbol, SYMBOLS, first), strict=True))

    def without_division(formula):
        if not isinstance(formula, tuple):
            return symbols.get(formula, formula)
        (function, _), left, right = formula[0], *map(without_division, formula[1:])
        return function(left, larger(right, 1) if function in (operator.floordiv, operator.mod) else right)

    for left, right in (map(without_division, pair) for pair in equations):
        difference = left - right
        assert difference == resolve([difference], trace.first.symbols)[0]
    size = without_division(formula)
    simpler = (trace.substitution() or (lambda size: size))(size)
    for numbers in itertools.product(range(5), repeat=3):
        named = dict(zip(SYMBOLS, numbers, strict=True))
        assert not holds(trace, **named) or resolve([simpler], named) == resolve([size], named)


def test_sizes_that_are_computed_in_different_ways_are_one_object():
    trace = Trace()
    past, new, side = trace.symbol("past", 3), trace.symbol("new", 2), trace.symbol("side", 9)
    assert equal(12 * (past + new) * side // (4 * new + 4 * past), 3 * side)
    assert equal(((side - 1) // 2 + 1 + 2 - 3) // 2 + 1, -(-side // 4))
    assert equal(np.array([past, new, 12], object).prod() % 3, 0)
    assert not trace.first.guards
    total = trace.symbol("total", 5)
    assert total == past + new
    assert equal(trace.substitution()(total * side), past * side + new * side)


@pytest.mark.parametrize(
    ("use", "value", "holds_for"),
    [
        (lambda n: bool(n < 7), True, range(7)),
        (lambda n: bool(2 * n == 6), False, [0, 1, 2, *range(4, 30)]),
        (bool, True, range(1, 30)),
        (lambda n: int(n + 1), 6, [5]),
        (lambda n: int(n // 2), 2, [4, 5]),
        (lambda n: n * 0.5, 2.5, [5]),
        (lambda n: len(range(n)), 5, [5]),
        (lambda n: n & 6, 4, [5]),
        (near, 5, range(1, 21)),
    ],
)
def test_what_a_builder_learns_is_guarded(use, value, holds_for):
    trace = Trace()
    assert use(trace.symbol("n", 5)) == value
    assert [n for n in range(30) if holds(trace, n=n)] == list(holds_for)


def test_a_graph_traced_on_one_element_serves_other_shapes():
    trace = Trace()
    batch, length = trace.symbol("batch", 1), trace.symbol("length", 1)
    x = placeholder("x", (batch, length, 4), np.float32)
    heads = build.transpose(build.reshape(x, (batch, -1, 2, 2)), (0, 2, 3, 1))
    model = Model([x], [functions.mean(heads * functions.arange(length, np.float32), [3])], trace)
    values = np.arange(3 * 8 * 4, dtype=np.float32).reshape(3, 8, 4)
    expected = (values * np.arange(8)[:, None]).mean(1).reshape(3, 2, 2, 1)
    np.testing.assert_array_equal(model.run(values)[0], expected)
    assert model.accepts(np.zeros((1, 50_000, 4), np.float32))
    assert not any(map(model.accepts, [values[..., :3], values.astype(np.int32)]))


@pytest.mark.parametrize("step", [-3, -1, 1, 2])
def test_slices_follow_python_wherever_their_guards_hold(step):
    for start, stop, first in itertools.product([None, -9, -2, 0, 3, 2**63 - 1], [None, -(2**63), -1, 4], [0, 2, 6]):
        trace = Trace()
        length = trace.symbol("length", first)
        (size,) = (y := build.slice_axis(placeholder("x", [length], np.int8), 0, start, stop, step)).shape
        for n in filter(lambda n: holds(trace, length=n), range(12)):
            chosen = range(n)[start:stop:step]
            assert resolve([size], {"length": n}) == (len(chosen),)
            assert not chosen or resolve(getattr(y.op, "starts", [0]), {"length": n}) == (chosen[0],)


@pytest.mark.parametrize("first", [3, 2**40])
def test_sizes_too_large_for_memory_are_refused_by_an_old_plan_and_a_new_one(first):
    trace = Trace()
    n = trace.symbol("n", 3)
    model = Model([], [build.broadcast(functions.size_as_tensor(n, np.int8), [n, n])], trace, [n])
    if first == 3:
        assert model.run(first)[0].shape == (3, 3)
    with pytest.raises(MemoryError):
        model.run(2**32)  # whose square wraps to 0


def test_long_sums_and_high_powers_stay_small():
    trace = Trace()
    total = sum(trace.symbol(f"size {n}", n) for n in range(1000))
    power = trace.symbol("one", 1)
    for _ in range(20):
        power *= power
    assert (int(total), int(power)) == (499500, 1)
    assert all(sum(map(len, size.terms)) < 100 for size in (total, power))
