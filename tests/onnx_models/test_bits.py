"""`Session(bits=...)`, against `lowp.Dense` and a plain oracle."""

import pickle

import numpy as np
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto
from onnx_models.building import MICROSOFT, assert_same, declare, graph, model, node, on_runtime, one_node, rngs

import lowp
from lowp._graph.operators.dense import DenseProduct
from lowp.onnx import Session


def floats(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


X, W, BIAS = floats(0, 2, 5, 70), floats(1, 70, 19), floats(2, 19)
LINEAR = [node("MatMul", "x w", "sums"), node("Add", "bias sums", "y")]


def linear(x=X, w=W, bias=BIAS):
    return model(LINEAR, {"x": x}, {"w": w, "bias": bias})


def kernels(session, feeds):
    return [step.kernel.partition(" ")[2] for step in session.explain(feeds)]


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_a_product_and_its_bias_are_one_dense_layer(kernel, bits):
    session = Session(linear(), bits=bits)
    assert_same(session.run(None, {"x": X})[0], lowp.Dense(W, BIAS, bits=bits)(X))
    assert session.lowp_nodes == ["sums"]
    assert kernels(session, {"x": X}) == ["dense" if bits == 8 else "block product"]
    assert [(item.name, item.layer) for item in session.layers()] == [("sums", None)]


@settings(max_examples=25)
@given(rngs, st.integers(1, 40), st.integers(1, 200), st.integers(1, 90))
def test_any_rows_equal_the_oracle_and_the_definition(rng, m, k, n):
    x, w = floats(rng, m, k) * np.float32(10.0) ** rng.integers(-20, 20, (m, 1)).astype(np.float32), floats(rng, k, n)
    x[rng.integers(m), rng.integers(k)] = rng.choice([np.nan, np.inf, 0])
    (found,) = Session(one_node("MatMul", {"x": x}, {"w": w}), bits=8).run(None, {"x": x})
    assert_same(found, oracle.dense(x, w))
    quantized = lowp.quantize(w, axis=1)
    assert_same(DenseProduct((quantized.values,), quantized.scale, None).define([x], (m, n)), found)


def test_siblings_are_one_step_for_all_lengths(graphs):
    weights = {"q": floats(3, 70, 16), "k": floats(4, 70, 33), "v": W}
    nodes = [node("MatMul", f"x {name}", name.upper()) for name in weights]
    proto = model(nodes, {"x": X}, weights, "Q K V")
    proto.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "length"
    session = Session(proto, bits=8)
    for length in (5, 2, 67, 300):
        x = floats(length, 2, length, 140)[..., ::2]
        for found, w in zip(session.run(None, {"x": x}), weights.values(), strict=True):
            assert_same(found, oracle.dense(x, w))
    assert len(graphs) == 1
    assert kernels(session, {"x": X}).count("dense") == 1


@pytest.mark.parametrize("shape", [(70,), (0, 70), (3, 1, 70), (2, 3, 50, 70)])
@pytest.mark.parametrize("cores", [1, 3])
def test_rows_of_any_rank_and_order_with_a_residual(machine, cores, shape):
    machine(cores)
    x, w = floats(3, *shape), floats(4, 70, 70)
    nodes = [node("Transpose", "x", "rows"), node("MatMul", "rows w", "sums"), node("Add", "sums rows", "y")]
    found = Session(model(nodes, {"x": x.T}, {"w": w}), bits=8).run(None, {"x": x.T.copy()})[0]
    assert_same(found, oracle.dense(x, w) + x)
    nodes = [node("MatMul", "x w", "sums"), node("Add", "sums x", "y")]
    assert_same(Session(model(nodes, {"x": x}, {"w": w}), bits=8).run(None, {"x": x})[0], found)


@pytest.mark.parametrize("bits", [8, 4])
def test_gemm_with_every_attribute(bits):
    x = X[0].T.copy()
    proto = one_node("Gemm", {"x": x}, {"w": W.T.copy(), "c": BIAS}, transA=1, transB=1, alpha=0.5, beta=2.0)
    assert_same(Session(proto, bits=bits).run(None, {"x": x})[0], 0.5 * lowp.Dense(W, bits=bits)(x.T) + 2 * BIAS)


def test_float16_weights():
    x, w, bias = (np.float16(array) for array in (X, W, BIAS))
    assert_same(Session(linear(x, w, bias), bits=8).run(None, {"x": x})[0], np.float16(oracle.dense(x, w, bias)))


def test_the_weights_of_onnxruntimes_attention():
    constants = {"w": floats(3, 70, 48) / 10, "bias": floats(4, 48)}
    proto = one_node("Attention", {"x": X}, constants, domain=MICROSOFT, num_heads=2)
    session = Session(proto, bits=8)
    np.testing.assert_allclose(session.run(None, {"x": X})[0], on_runtime(proto, {"x": X}), atol=0.05)
    assert session.lowp_nodes == ["y"]
    assert "dense" in kernels(session, {"x": X})


def test_a_product_in_a_branch():
    branches = {f"{side}_branch": graph([node("MatMul", "x w", side)], {}, outputs=side) for side in ("then", "else")}
    feeds = {"x": X, "flag": np.array(True)}
    session = Session(model([node("If", "flag", "y", **branches)], feeds, {"w": W}), bits=8)
    assert_same(session.run(None, feeds)[0], oracle.dense(X, W))
    assert sorted(session.lowp_nodes) == ["else", "then"]


def test_what_stays_in_floats():
    feeds = {"ids": np.arange(4), "fed": floats(5, 19, 19)}
    infinite = np.full((19, 2), np.inf, np.float32)
    nodes = [
        node("Gather", "table ids", "x"),
        node("Transpose", "table", "head"),
        node("MatMul", "x head", "tied"),
        node("MatMul", "x fed", "late"),
        node("MatMul", "x infinite", "wild"),
        node("MatMul", "x stack", "batched"),
    ]
    constants = {"table": W, "infinite": infinite, "stack": floats(6, 2, 19, 3)}
    proto = model(nodes, feeds, constants, "tied late wild batched")
    with pytest.warns(UserWarning, match="nothing in this model runs on lowp") as caught:
        sessions = Session(proto), Session(proto, bits=4)
    assert not any("bits=8" in str(warning.message) for warning in caught)
    for plain, rounded in zip(*(session.run(None, feeds) for session in sessions), strict=True):
        assert_same(rounded, plain)


def test_weights_keep_their_floats_for_other_readers_and_may_be_overridden():
    proto = linear()
    proto.graph.input.append(declare("w", W))
    session = Session(proto, bits=8)
    y, w = session.run(["y", "w"], {"x": X})
    assert_same(y, oracle.dense(X, W, BIAS))
    assert_same(w, W)
    np.testing.assert_allclose(session.run(None, {"x": X, "w": -W})[0], BIAS - X @ W, atol=1e-4)


def test_the_cache_and_a_pickle_tell_bits_apart():
    with pytest.warns(UserWarning, match="pass bits=8"):
        plain = Session(linear())
    np.testing.assert_allclose(plain.run(None, {"x": X})[0], X @ W + BIAS, atol=1e-4)
    for bits in (8, 4):
        session = Session(linear(), bits=bits)
        for each in (session, pickle.loads(pickle.dumps(session))):
            assert_same(each.run(None, {"x": X})[0], lowp.Dense(W, BIAS, bits=bits)(X))


@pytest.mark.parametrize(("bits", "error"), [(16, ValueError), (0, ValueError), ("8", TypeError), (True, TypeError)])
def test_other_bits_are_refused(bits, error):
    with pytest.raises(error, match="bits must"):
        Session(one_node("Cast", {"x": X}, to=TensorProto.INT8), bits=bits)
