"""Attention as exporters spell it out: what becomes one step, what does not, and that both agree with onnxruntime."""

import numpy as np
import pytest
from onnx_models.building import parsed, runtime

from lowp._graph.operators.attention import Attention
from lowp.onnx import Session

pytestmark = pytest.mark.filterwarnings("ignore:nothing in this model runs on lowp")

PORTS = "float[B, 4, L, 8] q, float[B, 4, S, 8] k, float[B, 4, S, 8] v, float[B, 1, L, S] bias, bool[B, 1, L, S] seen"
CONSTANTS = {
    **{name: np.float32(x) for name, x in {"half": 0.5, "zero": 0, "lowest": -np.inf, "low": -3}.items()},
    **{name: np.int64(x) for name, x in {"two": [2], "twice": [1, 1, 2, 1, 1], "any": [-1]}.items()},
    "per_head": np.float32([1, 2, 3, 4]).reshape(4, 1, 1),
}
PRODUCTS = "kt = Transpose<perm = [0, 1, 3, 2]>(k)  s = MatMul(q, kt)"
MIX = "p = Softmax<axis = 3>(x)  y = MatMul(p, v)"


def merged(x):
    """With the batch and the heads as one axis."""
    return (
        f"{x}_tail = Shape<start = 2>({x})  {x}_shape = Concat<axis = 0>(any, {x}_tail)  {x}3 = Reshape({x}, {x}_shape)"
    )


FOUND = {
    "bare": f"{PRODUCTS}  x = Identity(s)  {MIX}",
    "BERT": f"{PRODUCTS}  t = Div(s, half)  x = Add(t, bias)  {MIX}",
    "bias first": f"{PRODUCTS}  t = Mul(half, s)  x = Add(bias, t)  {MIX}",
    "two biases": f"{PRODUCTS}  t = Add(s, bias)  x = Add(t, per_head)  {MIX}",
    "masked fill": f"{PRODUCTS}  x = Where(seen, s, lowest)  {MIX}",
    "inverse fill": f"{PRODUCTS}  hidden = Not(seen)  t = Where(hidden, lowest, s)  x = Add(t, bias)  {MIX}",
    "SDPA": f"""{merged("k")}  kt3 = Transpose<perm = [0, 2, 1]>(k3)
        lead = Shape<end = 2>(k)  last = Shape<start = 1>(kt3)  all = Concat<axis = 0>(lead, last)
        kt = Reshape(kt3, all)  qs = Mul(q, half)  ks = Mul(kt, half)  s = MatMul(qs, ks)
        mask = Where(seen, zero, lowest)  x = Add(s, mask)  p = Softmax<axis = -1>(x)
        undefined = IsNaN(p)  cleared = Where(undefined, zero, p)  y = MatMul(cleared, v)""",
    "BART": f"""{merged("q")}  {merged("k")}  {merged("v")}
        kt = Transpose<perm = [0, 2, 1]>(k3)  s3 = MatMul(q3, kt)
        lead = Shape<end = 2>(q)  last = Shape<start = 1>(s3)  all = Concat<axis = 0>(lead, last)
        s = Reshape(s3, all)  x = Add(s, bias)  {merged("x")}  p = Softmax<axis = -1>(x3)  y = MatMul(p, v3)""",
}
NOT_FOUND = {
    "softmax over queries": f"{PRODUCTS}  p = Softmax<axis = 2>(s)  y = MatMul(p, v)",
    "a mild fill": f"{PRODUCTS}  x = Where(seen, s, low)  {MIX}",
    "a scale for each head": f"{PRODUCTS}  x = Mul(s, per_head)  {MIX}",
    "a scaled bias": f"{PRODUCTS}  t = Add(s, bias)  x = Mul(t, half)  {MIX}",
    "a reciprocal": f"{PRODUCTS}  t = Exp(s)  x = Div(half, t)  {MIX}",
}


def normal(rng, *shape):
    return rng.normal(0, 0.5, shape).astype(np.float32)


def feeds(batch, queries, keys):
    rng = np.random.default_rng(keys)
    seen = rng.random((batch, 1, queries, keys)) < 0.7
    seen[:, :, 1:2] = False
    q, k, v = (normal(rng, batch, 4, tokens, 8) for tokens in (queries, keys, keys))
    return {"q": q, "k": k, "v": v, "bias": normal(rng, *seen.shape), "seen": seen}


def check(proto, all_feeds):
    """Gives the steps' kernels."""
    session, oracle = Session(proto), runtime(proto, fuse=False)
    for each in all_feeds:
        for found, expected in zip(session.run(None, each), oracle.run(None, each), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-5, strict=True)
    return [step.kernel.partition(" ")[2] for step in session.explain(each)]


@pytest.mark.parametrize("name", FOUND | NOT_FOUND)
def test_attention_is_found_where_it_is(name, graphs):
    proto = parsed(f"g ({PORTS}) => (y) {{ {(FOUND | NOT_FOUND)[name]} }}", **CONSTANTS)
    kernels = check(proto, [feeds(2, 5, 7), feeds(3, 30, 19), feeds(1, 1, 4)])
    assert (kernels.count("attention"), kernels.count("float product")) == ((1, 0) if name in FOUND else (0, 2))
    assert len(graphs) == 1


def test_softmax_before_opset_13():
    proto = parsed(f"g ({PORTS}) => (y) {{ {FOUND['BERT']} }}", opset=11, **CONSTANTS)
    assert "attention" in check(proto, [feeds(2, 5, 7)])


def test_shares_that_are_an_output_too():
    proto = parsed(f"g ({PORTS}) => (y, p) {{ {FOUND['BERT']} }}", **CONSTANTS)
    assert "attention" in check(proto, [feeds(2, 5, 7)])


def test_scores_that_a_bias_broadcasts():
    ports = PORTS.replace("[B, 1, L, S] bias", "[3, 1, 1, L, S] bias")
    proto = parsed(f"g ({ports}) => (y) {{ {FOUND['BERT'].replace('axis = 3', 'axis = -1')} }}", **CONSTANTS)
    check(proto, [feeds(2, 5, 7) | {"bias": normal(np.random.default_rng(0), 3, 1, 1, 5, 7)}])


def test_a_decoder_copies_its_cache_once_and_never_repeats_it(graphs):
    def cached(x):
        return f"""all_{x} = Concat<axis = 2>(past_{x}, new_{x})  spaced_{x} = Unsqueeze(all_{x}, two)
            repeated_{x} = Expand(spaced_{x}, twice)  tail_{x} = Shape<start = 2>(all_{x})
            shape_{x} = Concat<axis = 0>(lead, tail_{x})  {x} = Reshape(repeated_{x}, shape_{x})"""

    ports = ", ".join(f"float[B, 2, P, 8] past_{x}, float[B, 2, L, 8] new_{x}" for x in "kv")
    body = f"lead = Shape<end = 2>(q)  {cached('k')}  {cached('v')}  {FOUND['bare']}"
    proto = parsed(f"g (float[B, 4, L, 8] q, {ports}) => (y, all_k, all_v) {{ {body} }}", **CONSTANTS)
    rng = np.random.default_rng(0)

    def step(past, tokens):
        parts = {f"{age}_{x}": normal(rng, 2, 2, n, 8) for x in "kv" for age, n in (("past", past), ("new", tokens))}
        return {"q": normal(rng, 2, 4, tokens, 8), **parts}

    kernels = check(proto, [step(0, 6), step(6, 1), step(7, 1)])
    assert kernels[: kernels.index("attention")] == ["copy"] * 4
    (tensors,) = graphs
    (attention,) = (x for x in tensors if isinstance(x.op, Attention))
    assert [x.shape[1] for x in attention.inputs[:3]] == [4, 2, 2]
