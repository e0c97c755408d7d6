"""MatMulNBits and blocked DequantizeLinear, against float64 and onnxruntime."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper
from onnx_models import building

from lowp.onnx import Session

K, N, BLOCKS = 80, 7, 3


def exact_rows(rng, shape):
    """Whole numbers that every run of 32 rounds to themselves."""
    x = rng.choice([-127, 127], (*shape, K)) * (rng.random((*shape, K)) < 0.5)
    return x.astype(np.float32)


def packed(fields, bits):
    padded = np.pad(fields, [(0, 0), (0, -fields.shape[1] % (8 // bits))]).reshape(len(fields), -1, 8 // bits)
    return (padded << np.arange(0, 8, bits)).sum(axis=2).astype(np.uint8)


def run_natively(model, x):
    session = Session(model)
    assert session.lowp_nodes == ["y"]
    assert "block product" in str(session.explain({"x": x}))
    return session.run(None, {"x": x})[0]


def n_bits(rng, x, bits, zeros, shuffled=False):
    """A model, and its result in float64."""
    codes, scale = rng.integers(0, 2**bits, (N, 32 * BLOCKS)), rng.normal(0, 0.01, (N, BLOCKS)).astype(x.dtype)
    zero = rng.integers(0, 2**bits, (N, BLOCKS)) if zeros else np.full((N, BLOCKS), 2 ** (bits - 1))
    groups, bias = np.arange(K, dtype=np.int32) // 32, rng.normal(size=N).astype(x.dtype)
    zero, groups = zero + 0.25 if zeros == "float" else zero, rng.permutation(groups) if shuffled else groups
    constants = {
        "b": packed(codes, bits).reshape(N, BLOCKS, -1),
        "scales": scale,
        "zeros": zeros and (zero.astype(x.dtype) if zeros == "float" else packed(zero, bits)),
        "g_idx": groups if shuffled else None,
        "bias": bias,
    }
    sizes = {"K": K, "N": N, "bits": bits, "block_size": 32}
    model = building.one_node("MatMulNBits", {"x": x}, constants, domain=building.MICROSOFT, **sizes)
    return model, x @ ((codes[:, :K] - zero[:, groups]) * scale[:, groups].astype(float)).T + bias


@pytest.mark.parametrize(
    ("bits", "zeros"), [(2, None), (4, None), (4, "packed"), (4, "float"), (8, None), (8, "packed")]
)
def test_matmul_n_bits(bits, zeros):
    rng = np.random.default_rng(bits)
    x = exact_rows(rng, (2, 3))
    model, expected = n_bits(rng, x, bits, zeros)
    np.testing.assert_allclose(run_natively(model, x), expected, atol=2e-3)
    theirs = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]
    np.testing.assert_allclose(theirs, expected, atol=2e-3)


def test_scattered_groups():
    rng = np.random.default_rng(0)
    x = exact_rows(rng, ())
    model, expected = n_bits(rng, x, 4, "packed", shuffled=True)
    np.testing.assert_allclose(run_natively(model, x), expected, atol=1e-4)


def test_float16():
    rng = np.random.default_rng(0)
    x = exact_rows(rng, (6,)).astype(np.float16)
    model, expected = n_bits(rng, x, 4, None, shuffled=True)
    (found,) = Session(model).run(None, {"x": x})
    assert found.dtype == np.float16
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("kind", [TensorProto.INT4, TensorProto.UINT4, TensorProto.UINT8])
@pytest.mark.parametrize("transposed", [False, True])
def test_blocked_dequantize_linear(kind, transposed):
    rng, dtype = np.random.default_rng(kind), helper.tensor_dtype_to_np_dtype(kind)
    x, low = exact_rows(rng, (6,)).T.copy(), -8 if kind == TensorProto.INT4 else 0
    codes, zero = (rng.integers(low, low + 16, (rows, N)) for rows in (K, BLOCKS))
    scale, blocks = building.scales(rng, (BLOCKS, N)), np.arange(K) // 32
    constants = {"codes": codes.astype(dtype), "scale": scale, "zero": zero.astype(dtype)}
    nodes = [
        building.node("DequantizeLinear", "codes scale zero", "w", axis=int(transposed), block_size=32),
        building.node("Gemm", "x w", "y", transA=1, transB=int(transposed)),
    ]
    model = building.model(nodes, {"x": x}, {name: v.T if transposed else v for name, v in constants.items()})
    w = np.float32(codes - zero[blocks]) * scale[blocks]
    np.testing.assert_allclose(run_natively(model, x), x.T.astype(float) @ w, atol=1e-3)
    np.testing.assert_array_equal(Session(model).run(["w"], {"x": x})[0], w.T if transposed else w)


def bnb4(rng, x, quant_type, block_size, **attributes):
    constants = {
        "b": building.codes(rng, N * K // 2, np.uint8),
        "absmax": building.scales(rng, -(-N * K // block_size)).astype(x.dtype),
    }
    sizes = {"K": K, "N": N, "block_size": block_size, "quant_type": quant_type} | attributes
    return building.one_node("MatMulBnb4", {"x": x}, constants, domain=building.MICROSOFT, **sizes)


@pytest.mark.parametrize("quant_type", [0, 1], ids=["FP4", "NF4"])
@pytest.mark.parametrize("block_size", [16, 64])
def test_each_weight_of_matmul_bnb4_is_near_onnxruntimes(kernel, quant_type, block_size):
    x = 127 * np.eye(K, dtype=np.float32)
    model = bnb4(np.random.default_rng(block_size), x, quant_type, block_size)
    largest = 127 * 0.04
    np.testing.assert_allclose(run_natively(model, x), building.on_runtime(model, {"x": x}), atol=0.004 * largest)


@pytest.mark.filterwarnings("ignore:nothing in this model runs on lowp")
@pytest.mark.parametrize("quant_type", [0, 1], ids=["FP4", "NF4"])
def test_matmul_bnb4_that_has_no_blocks_along_its_depth_runs_in_floats(quant_type):
    eye = np.eye(70, dtype=np.float32)
    model = bnb4(np.random.default_rng(0), eye, quant_type, 64, K=70, N=8)
    w, session = building.on_runtime(model, {"x": eye}), Session(model)
    np.testing.assert_allclose(session.run(None, {"x": eye})[0], w, rtol=1e-6)
    assert session.lowp_nodes == []
    # onnxruntime's CPU kernel ignores transB, so it is no oracle for the product the other way round.
    eye = np.eye(8, dtype=np.float32)
    model = bnb4(np.random.default_rng(0), eye, quant_type, 64, K=70, N=8, transB=0)
    np.testing.assert_allclose(building.on_lowp(model, {"x": eye}), w.T, rtol=1e-6)
