import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx_models.building import assert_same, codes, declare, graph, model, node, on_runtime

from lowp.onnx import Session

rng = np.random.default_rng(0)
A, W, OTHER_W = codes(rng, (3, 40), np.uint8), codes(rng, (40, 40), np.int8), codes(rng, (40, 40), np.int8)
FEEDS = {"a": A}
PRODUCT = node("MatMulInteger", "a w", "y", name="product")


def exact(a=A, w=W):
    return a.astype(np.int32) @ w.astype(np.int32)


def simple():
    return model([PRODUCT], FEEDS, {"w": W})


@pytest.mark.parametrize("as_source", [str, lambda path: path, lambda path: path.read_bytes(), onnx.load])
def test_a_model_comes_from_a_path_bytes_or_a_proto(tmp_path, as_source):
    path = tmp_path / "my modèle.onnx"
    onnx.save(simple(), path)
    session = Session(as_source(path))
    assert session.lowp_nodes == ["product"]
    assert_same(session.run(None, FEEDS)[0], exact())


def test_external_data_is_found_beside_the_model(tmp_path):
    path = tmp_path / "a folder" / "model.onnx"
    path.parent.mkdir()
    onnx.save(simple(), path, save_as_external_data=True, location="weights.bin")
    assert_same(Session(path).run(None, FEEDS)[0], exact())
    with pytest.raises(ValueError, match=r"'w' in an external file.*pass the model's path"):
        Session(onnx.load(path, load_external_data=False))


def test_what_is_not_a_model_is_refused(tmp_path):
    path = tmp_path / "model.onnx"
    with pytest.raises(FileNotFoundError, match=r"model\.onnx"):
        Session(path)
    for content in (b"", b"<html>Not found</html>", simple().SerializeToString()[:500]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"must be an ONNX model, but .*model\.onnx"):
            Session(path)
    with pytest.raises(TypeError, match=r"path_or_model must be a path.*not 7"):
        Session(7)


def test_a_graph_that_cannot_run_is_refused_on_loading():
    with pytest.raises(ValueError, match=r"node 'product' \(MatMulInteger\) needs 'w'"):
        Session(model([PRODUCT], FEEDS))
    with pytest.raises(NotImplementedError, match=r"node 'z' \(com\.microsoft\.Inverse\) cannot run"):
        Session(model([PRODUCT, node("Inverse", "y", "z", domain="com.microsoft")], FEEDS, {"w": W}))


def test_the_session_and_the_callers_model_do_not_affect_each_other():
    proto = simple()
    session = Session(proto)
    session.run(None, FEEDS)
    assert proto == simple()
    session = Session(proto)
    proto.graph.initializer[0].raw_data = OTHER_W.tobytes()
    proto.graph.node[0].op_type = "Add"
    proto.graph.input[0].type.Clear()
    assert_same(session.run(None, FEEDS)[0], exact())


@pytest.mark.parametrize(
    ("nodes", "constants"),
    [
        ([], {"w": W}),
        ([node("Constant", "", "w", value=numpy_helper.from_array(W))], {}),
        ([node("Transpose", "stored", "w")], {"stored": W.T}),
    ],
    ids=["initializer", "Constant", "computed from constants"],
)
def test_constant_weights_are_packed_once_whatever_the_zero_point(packings, nodes, constants):
    session = Session(model([*nodes, node("MatMulInteger", "a w za", "y")], {"a": A, "za": np.uint8(0)}, constants))
    for zero_point in range(3):
        (y,) = session.run(None, {"a": A, "za": np.uint8(zero_point)})
        assert_same(y, exact(A.astype(np.int32) - zero_point))
    assert len(packings) == 1


@pytest.mark.parametrize("through", ["Identity", "Transpose"])
def test_fed_weights_are_never_stale(through):
    session = Session(model([node(through, "stored", "w"), PRODUCT], {"a": A, "stored": W}, {"stored": W}))
    arrange, buffer = np.transpose if through == "Transpose" else np.asarray, np.empty_like(W)
    assert_same(session.run(None, FEEDS)[0], exact(w=arrange(W)))
    for weights in (OTHER_W, W // 2):
        buffer[:] = weights
        assert_same(session.run(None, {"a": A, "stored": buffer})[0], exact(w=arrange(weights)))
    assert_same(session.run(None, FEEDS)[0], exact(w=arrange(W)))


def test_random_nodes_are_not_taken_for_constants():
    session = Session(model([PRODUCT, node("RandomNormal", "", "noise", shape=[8])], FEEDS, {"w": W}))
    assert not np.array_equal(session.run(["noise"], {}), session.run(["noise"], {}))


def test_results_are_private_and_in_c_order():
    session = Session(model([PRODUCT, node("Transpose", "w", "flipped")], FEEDS, {"w": W}))
    names = ["y", "y", "a", "w", "flipped"]
    for _ in range(2):
        for result, expected in zip(session.run(names, FEEDS), [exact(), exact(), A.copy(), W, W.T], strict=True):
            assert_same(result, expected)
            assert result.flags.c_contiguous
            result.fill(0)
    assert A.any()


def test_unnamed_and_unordered_nodes():
    nodes = [node("Neg", "sums", "y"), node("MatMulInteger", "a w", "sums", domain="ai.onnx")]
    session = Session(model(nodes, FEEDS, {"w": W}))
    assert session.lowp_nodes == ["sums"]
    assert_same(session.run(None, FEEDS)[0], -exact())


def test_products_in_the_branches_of_an_if_run_on_lowp(packings):
    feeds = {"a": A, "pick": np.True_}
    scaled = [node("MatMulInteger", "a w", "sums", name="outer weights"), node("DequantizeLinear", "sums s", "first")]
    cast = [node("MatMulInteger", "a v", "more", name="own weights"), node("Cast", "more", "second", to=1)]
    branches = {"then_branch": graph(scaled, {}, {}, "first"), "else_branch": graph(cast, {}, {"v": OTHER_W}, "second")}
    session = Session(model([node("If", "pick", "y", **branches)], feeds, {"w": W, "s": np.float32(2)}, opset=11))
    assert sorted(session.lowp_nodes) == ["outer weights", "own weights"]
    for pick, expected in 2 * [(True, 2 * exact()), (False, exact(w=OTHER_W))]:
        assert_same(session.run(None, {"a": A, "pick": pick})[0], expected.astype(np.float32))
    assert len(packings) == 2


def test_a_loop_whose_weights_change_in_each_turn():
    body = graph(
        [node("MatMulInteger", "a b", "sums"), node("Neg", "b", "next"), node("Identity", "go", "go_on")],
        {"turn": np.int64(0), "go": np.True_, "b": W},
        outputs="go_on next sums",
    )
    loop = node("Loop", "turns always w", "last y", body=body)
    (y,) = Session(model([loop], FEEDS, {"turns": np.int64(2), "always": np.True_, "w": W})).run(None, FEEDS)
    assert_same(y.reshape(2, 3, 40), np.stack([exact(), exact(w=-W)]))


def test_products_in_a_models_own_functions_run_on_lowp():
    proto = model([node("Layer", "a w", "y", domain="mine")], FEEDS, {"w": W})
    proto.functions.append(helper.make_function("mine", "Layer", ["a", "w"], ["y"], [PRODUCT], proto.opset_import))
    proto.opset_import.append(helper.make_opsetid("mine", 1))
    session = Session(proto)
    assert len(session.lowp_nodes) == 1
    assert_same(session.run(None, FEEDS)[0], exact())


def test_operators_that_onnx_defines_as_functions():
    nodes = [PRODUCT, node("Cast", "y", "sums", to=1), node("Mul", "sums s", "real"), node("Gelu", "real", "z")]
    proto = model(nodes, FEEDS, {"w": W // 2, "s": np.float32(1e-4)}, "z")
    np.testing.assert_allclose(Session(proto).run(None, FEEDS)[0], on_runtime(proto, FEEDS), atol=1e-5)


def test_threads_share_a_session():
    session = Session(model([PRODUCT], {"a": A, "w": W}, {"w": W}))
    jobs = 50 * [{"a": A}, {"a": A, "w": OTHER_W}]
    with ThreadPoolExecutor(4) as pool:
        for feeds, (y,) in zip(jobs, pool.map(lambda feeds: session.run(None, feeds), jobs), strict=True):
            assert_same(y, exact(**feeds))


@pytest.mark.parametrize(
    ("names", "feeds", "error", "message"),
    [
        (None, {}, ValueError, r"feeds lacks \['a'\]"),
        (None, {"a": A, "b": A}, ValueError, r"feeds has 'b', which is not an input.*\['a'\]"),
        (None, {"a": A, "w": W}, ValueError, r"feeds has 'w', which is not an input"),
        (None, {"a": A.astype(float)}, TypeError, r"feeds\['a'\] must be uint8, not float64"),
        (None, {"a": A[0]}, ValueError, r"feeds\['a'\] must have shape \(any, 40\), not \(40,\)"),
        (None, {"a": A[:, :5]}, ValueError, r"must have shape \(any, 40\), not \(3, 5\)"),
        (None, [A], TypeError, r"feeds must be a dict with the keys \['a'\]"),
        ("y", FEEDS, TypeError, r"names must be None or a list such as \['y'\], not a str"),
        ([0], FEEDS, TypeError, r"names must hold strings"),
        (["z"], FEEDS, ValueError, r"names has 'z', which is not a tensor of the model; it has \['y'\]"),
    ],
)
def test_bad_arguments_to_run(names, feeds, error, message):
    proto = simple()
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    with pytest.raises(error, match=message):
        Session(proto).run(names, feeds)


def test_only_the_inputs_that_a_tensor_depends_on_are_needed():
    proto = simple()
    proto.graph.input.append(declare("unused", A))
    assert_same(Session(proto).run(["y"], FEEDS)[0], exact())


def test_a_float_model_runs_with_a_warning():
    feeds = {"a": A.astype(np.float32)}
    with pytest.warns(UserWarning, match="nothing in this model runs on lowp.*quantize_static") as caught:
        session = Session(model([node("MatMul", "a w", "y")], feeds, {"w": W.astype(np.float32)}))
    assert caught[0].filename == __file__
    assert session.lowp_nodes == []
    assert_same(session.run(None, feeds)[0], exact().astype(np.float32))


def test_without_onnx_the_import_says_what_to_install():
    code = "import sys; sys.modules['onnx'] = None; import lowp.onnx"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ModuleNotFoundError: lowp.onnx needs the onnx package: run `pip install onnx`" in result.stderr
