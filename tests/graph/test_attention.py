"""Attention and its cache: the definitions against plain NumPy, and native code against them, bit for bit."""

import sys

import numpy as np
import pytest
from child import in_child
from draws import Draw
from guards import GuardedPolicy

from lowp._cpu import memory
from lowp._graph import build, reference
from lowp._graph.model import Model
from lowp._graph.operators.append import appended
from lowp._graph.operators.attention import attend
from lowp._graph.sizes import Trace
from lowp._graph.tensor import placeholder
from lowp._spec.attention import Zeroed


def in_float64(query, key, value, scale, bias, starts, ends):
    key, value = (np.repeat(x, query.shape[1] // x.shape[1], 1).astype(float) for x in (key, value))
    places = np.arange(key.shape[2])
    weights = np.exp(query @ key.swapaxes(2, 3) * scale + bias) * ((starts <= places) & (places < ends))
    return (weights @ value / np.maximum(weights.sum(3, keepdims=True), 1e-300)).swapaxes(1, 2)


class Case:
    """One graph, whose batch and counts of queries and keys are symbolic. Each token has its heads together."""

    def __init__(self, heads, key_heads, depth, width, has_bias=True, zeroed=Zeroed.WITHOUT_KEYS):
        self.trace, self.has_bias = Trace(), has_bias
        batch, queries, keys = (self.trace.symbol(name, 5) for name in ("batch", "queries", "keys"))
        shapes = (batch, queries, heads, depth), (batch, keys, key_heads, depth), (batch, keys, key_heads, width)
        tokens = [placeholder("tokens", shape, np.float32) for shape in shapes]
        bias = placeholder("bias", (1, heads, queries, keys), np.float32)
        starts, ends = (placeholder("bound", (batch, 1, queries, 1), np.int32) for _ in range(2))
        terms = {"bias": bias if has_bias else None, "starts": starts, "ends": ends, "zeroed": zeroed}
        y = attend(*(build.transpose(x, (0, 2, 1, 3)) for x in tokens), 0.2, **terms)
        self.model = Model([*tokens, bias, starts, ends], [y], self.trace)

    def feeds(self, rng, spans, **sizes):
        shapes = [[sizes.get(getattr(n, "name", None), n) for n in x.shape] for x in self.model.inputs]
        floats = [rng.normal(size=shape).astype(np.float32) for shape in shapes[:4]]
        queries, keys = sizes["queries"], sizes["keys"]
        own = np.arange(queries)[:, None] + keys - queries
        bounds = {
            "all": (0, keys),
            "causal": (0, own + 1),
            "window": (own - 20, own + 1),
            "any": rng.integers(-3, keys + 4, (2, *shapes[4])),
        }[spans]
        return [*floats, *(np.broadcast_to(bound, shapes[4]).astype(np.int32) for bound in bounds)]

    def run(self, feeds):
        (found,) = self.model.run(*feeds)
        given = dict(zip(self.model.inputs, feeds, strict=True))
        (defined,) = reference.run(self.model.outputs, given, self.model.bind(feeds))
        np.testing.assert_array_equal(found, defined, strict=True)
        return found

    def check(self, sizes):
        rng = np.random.default_rng(0)
        for spans, batch, queries, keys in sizes:
            feeds = *tokens, bias, starts, ends = self.feeds(rng, spans, batch=batch, queries=queries, keys=keys)
            wanted = in_float64(*(x.swapaxes(1, 2) for x in tokens), 0.2, bias * self.has_bias, starts, ends)
            np.testing.assert_allclose(self.run(feeds), wanted, atol=1e-5)


SIZES = [
    ("all", 1, 1, 1),
    ("all", 2, 7, 16),
    ("causal", 1, 1, 131),
    ("causal", 2, 29, 29),
    ("window", 1, 53, 70),
    ("any", 2, 11, 83),
]


@pytest.mark.parametrize("heads", [(6, 2, 64, 64, False), (2, 2, 32, 32), (2, 1, 5, 83), (1, 1, 19, 3)], ids=str)
def test_one_plan_serves_all_sizes(kernel, machine, heads):
    machine(3)
    case = Case(*heads)
    case.check(SIZES)
    assert len(case.model._plans) == 1
    case.check([("all", 0, 3, 3), ("all", 1, 0, 3), ("all", 1, 3, 0), ("all", 1, 30, 0)])


def check_random_attention(draw):
    key_heads = draw.randint(1, 3)
    case = Case(key_heads * draw.randint(1, 3), key_heads, 1 + draw.size(70), 1 + draw.size(70), draw.chance(0.5))
    spans = ("all", "causal", "window", "any")
    case.check([(draw.choice(spans), draw.size(2), draw.size(50), draw.size(90)) for _ in range(3)])


def test_random_attention(machine):
    for seed in range(6):
        machine(1 + seed % 3)
        check_random_attention(Draw(seed))


def test_keys_outside_a_span_reach_nothing(kernel):
    case, rng = Case(2, 1, 16, 16), np.random.default_rng(1)
    feeds = case.feeds(rng, "window", batch=1, queries=60, keys=60)
    clean = case.run(feeds)
    feeds[1][:, 25], feeds[2][:, 25], feeds[3][..., 25] = np.nan, np.inf, np.nan
    spoiled = case.run(feeds)
    assert np.isnan(spoiled[:, 25:46]).all()
    np.testing.assert_array_equal(np.delete(spoiled, range(25, 46), 1), np.delete(clean, range(25, 46), 1))


@pytest.mark.parametrize("zeroed", Zeroed)
def test_rows_without_a_softmax(kernel, zeroed):
    case = Case(1, 1, 8, 8, zeroed=zeroed)
    feeds = *_, bias, _, ends = case.feeds(np.random.default_rng(2), "all", batch=1, queries=5, keys=20)
    ends[0, 0, 0], bias[0, 0, 1], bias[0, 0, 2, 3], bias[0, 0, 3, 19] = 0, -np.inf, np.nan, np.inf
    bias[0, 0, 4] = np.finfo(np.float32).min
    rows = case.run(feeds)[0, :, 0]
    count = (1, 2, 4)[zeroed]
    assert not rows[:count].any()
    assert np.isnan(rows[count:4]).all()
    np.testing.assert_allclose(rows[4], feeds[2].mean(axis=(0, 1, 2)), atol=1e-6)


def test_shapes_that_disagree_are_refused():
    query, key = (placeholder("x", (1, heads, 4, 8), np.float32) for heads in (3, 2))
    with pytest.raises(ValueError, match=r"attention needs .* not \(1, 3, 4, 8\), \(1, 2, 4, 8\)"):
        attend(query, key, key, 1)


def check_appending(size):
    trace, rng = Trace(), np.random.default_rng(3)
    rows, tokens, length = (trace.symbol(name, value) for name, value in (("rows", 4), ("tokens", 2), ("length", 6)))
    past, new = placeholder("past", (2, 3, rows, size), "f"), placeholder("new", (2, tokens, 3, size), "f")
    counts = placeholder("counts", (2, 1, 1, 1), np.int32)
    present = appended(past, build.transpose(new, (0, 2, 1, 3)), counts, length)
    model = Model([past, new, counts], [present], trace, [length])
    for rows, tokens, length, kept in (4, 2, 6, (4, 4)), (0, 3, 3, (0, 0)), (9, 1, 12, (0, 9)), (5, 0, 5, (5, 2)):
        old, fresh = (rng.normal(size=shape).astype("f") for shape in ((2, 3, rows, size), (2, tokens, 3, size)))
        feeds = old, fresh, np.int32(kept).reshape(2, 1, 1, 1)
        wanted = np.zeros((2, 3, length, size), "f")
        for member, count in enumerate(kept):
            wanted[member, :, :count] = old[member, :, :count]
            wanted[member, :, count : count + tokens] = fresh[member].swapaxes(0, 1)
        np.testing.assert_array_equal(model.run(*feeds, length)[0], wanted)
        given, sizes = dict(zip(model.inputs, feeds, strict=True)), model.bind([*feeds, length])
        np.testing.assert_array_equal(reference.run([present], given, sizes)[0], wanted)
        with pytest.raises(IndexError, match=f"from 0 to {rows}, but is {rows + 1}"):
            model.run(old, fresh, np.full_like(feeds[2], rows + 1), length)


@pytest.mark.parametrize("size", [1, 19, 64])
def test_appending_to_a_cache(kernel, size):
    check_appending(size)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("end", ["first", "last"])
@in_child
def test_nothing_outside_a_buffer_is_touched(end):
    memory.policy = GuardedPolicy(end)
    for heads in (3, 1, 21, 19), (1, 1, 16, 32):
        Case(*heads).check(SIZES)
    check_appending(19)
