"""Tensors that a model keeps in other files, in sparse form, or wrongly."""

import os

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx_models.building import assert_same, graph, model, node, on_lowp

from lowp.onnx import Session

pytestmark = pytest.mark.filterwarnings("ignore:nothing in this model runs on lowp")
needs_links = pytest.mark.skipif(os.name == "nt", reason="links need a privilege")

FEEDS, WEIGHTS, SUMS = {"x": np.uint8([[1, 2]])}, np.int8([[1, 0], [3, -4]]), np.int32([[7, -8]])
PRODUCT = node("MatMulInteger", "x w", "y")


def external(location="data", like=WEIGHTS, **entries):
    tensor = numpy_helper.from_array(like, "w")
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def with_initializer(tensor):
    proto = model([PRODUCT], FEEDS)
    proto.graph.initializer.append(tensor)
    return proto


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.SerializeToString() if isinstance(content, onnx.ModelProto) else content)
    return path


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))
    return path


@needs_links
@pytest.mark.parametrize("folder", ["", "onnx"])
@pytest.mark.parametrize("location", ["data", "more data/w"])
@pytest.mark.parametrize("model_is_linked", [True, False])
def test_a_hub_cache_loads(tmp_path, folder, location, model_is_linked):
    blobs, snapshot = tmp_path / "models--a--b/blobs", tmp_path / "models--a--b/snapshots/0f" / folder
    link(snapshot / location, write(blobs / "1b", WEIGHTS.tobytes()))
    path, proto = snapshot / "model.onnx", with_initializer(external(location))
    link(path, write(blobs / "0a", proto)) if model_is_linked else write(path, proto)
    assert_same(on_lowp(path, FEEDS), SUMS)


@needs_links
def test_a_link_to_the_model_or_its_folder_finds_the_data(tmp_path):
    write(tmp_path / "store/data", WEIGHTS.tobytes())
    path = write(tmp_path / "store/model.onnx", with_initializer(external()))
    assert_same(on_lowp(link(tmp_path / "a/latest.onnx", path), FEEDS), SUMS)
    assert_same(on_lowp(link(tmp_path / "b", path.parent) / path.name, FEEDS), SUMS)


def test_hard_linked_data_loads(tmp_path):
    path = write(tmp_path / "model/model.onnx", with_initializer(external()))
    os.link(write(tmp_path / "original", WEIGHTS.tobytes()), path.with_name("data"))
    assert_same(on_lowp(path, FEEDS), SUMS)


@pytest.mark.parametrize("location", ["../private", "a/../../private", "{}/private", "", "."])
def test_a_path_that_leaves_the_folder_is_refused(tmp_path, location):
    write(tmp_path / "private", WEIGHTS.tobytes())
    path = write(tmp_path / "model/model.onnx", with_initializer(external(location.format(tmp_path))))
    with pytest.raises(ValueError, match="inside the model's folder"):
        Session(path)


@needs_links
@pytest.mark.parametrize("folder", ["model", "repository/snapshots/0f"])
@pytest.mark.parametrize(("location", "target"), [("data", "private/w"), ("data/w", "private")])
def test_a_link_that_leaves_the_folder_is_refused(tmp_path, folder, location, target):
    write(tmp_path / "private/w", WEIGHTS.tobytes())
    link(tmp_path / folder / "data", tmp_path / target)
    with pytest.raises(ValueError, match="outside the model's folder"):
        Session(write(tmp_path / folder / "model.onnx", with_initializer(external(location))))


@pytest.mark.parametrize("entries", [{"length": 4}, {"length": 0}, {}])
def test_a_tensor_may_lie_among_others(tmp_path, entries):
    write(tmp_path / "data", b"abc" + WEIGHTS.tobytes() + b"def")
    assert_same(on_lowp(write(tmp_path / "m.onnx", with_initializer(external(offset=3, **entries))), FEEDS), SUMS)


def test_packed_codes_may_lie_among_others(tmp_path):
    write(tmp_path / "data", b"\x21\x03rest")
    proto = model([node("DequantizeLinear", "w s", "y")], {}, {"s": np.float32(1)})
    proto.graph.initializer.append(external(like=np.zeros(3, helper.tensor_dtype_to_np_dtype(onnx.TensorProto.UINT4))))
    assert_same(on_lowp(write(tmp_path / "m.onnx", proto), {}), np.float32([1, 2, 3]))


@pytest.mark.parametrize(
    ("tensor", "error", "message"),
    [
        (external("absent"), FileNotFoundError, "'w' in 'absent'.*download or copy that file too"),
        (external(offset=1, length=4), ValueError, "up to byte 5, but that file has 4"),
        (external(length=2**62), ValueError, "but that file has 4"),
        (external(offset=-1), ValueError, "not a count of bytes"),
        (external(offset=1), ValueError, r"'w' does not hold int8 \(2, 2\)"),
    ],
)
def test_missing_or_short_data_is_named(tmp_path, tensor, error, message):
    write(tmp_path / "data", WEIGHTS.tobytes())
    with pytest.raises(error, match=message):
        Session(write(tmp_path / "m.onnx", with_initializer(tensor)))


@pytest.mark.parametrize("place", ["constant", "subgraph", "function"])
def test_an_inner_tensor_may_be_external(tmp_path, place):
    nodes, branch = [node("Constant", "", "w", value=external()), PRODUCT], graph([PRODUCT], {})
    branch.initializer.append(external())
    outer = {
        "constant": nodes,
        "subgraph": [node("If", "yes", "y", then_branch=branch, else_branch=branch)],
        "function": [node("F", "x", "y", domain="local")],
    }
    proto = model(outer[place], FEEDS, {"yes": True})
    proto.functions.append(helper.make_function("local", "F", ["x"], ["y"], nodes, proto.opset_import))
    os.link(write(tmp_path / "original", WEIGHTS.tobytes()), tmp_path / "data")
    assert_same(on_lowp(write(tmp_path / "m.onnx", proto), FEEDS), SUMS)


def sparse(indices, shape=(2, 2)):
    values = numpy_helper.from_array(np.int8([1, 3, -4]), "w")
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), shape)


@pytest.mark.parametrize("indices", [[0, 2, 3], [[0, 0], [1, 0], [1, 1]]])
def test_sparse_constants_and_initializers_are_read(indices):
    assert_same(on_lowp(model([node("Constant", "", "w", sparse_value=sparse(indices)), PRODUCT], FEEDS), FEEDS), SUMS)
    proto = model([PRODUCT], FEEDS)
    proto.graph.sparse_initializer.append(sparse(indices))
    for source in proto, proto.SerializeToString():
        assert_same(on_lowp(source, FEEDS), SUMS)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [(sparse([0, 2, 4]), "damaged"), (sparse([0, 2]), "2 indices for 3"), (sparse([0, 2, 3], [2**20] * 2), "2 GiB")],
)
def test_a_wrong_sparse_tensor_is_refused(tensor, message):
    with pytest.raises(ValueError, match=message):
        Session(model([node("Constant", "", "w", sparse_value=tensor), PRODUCT], FEEDS))


@pytest.mark.parametrize("place", ["input", "output", "sequence", "initializer", "attribute"])
def test_an_unknown_data_type_is_named(place):
    proto = model([PRODUCT, node("Cast", "y", "z", to=122 if place == "attribute" else 1)], FEEDS, {"w": WEIGHTS}, "z")
    if place == "initializer":
        proto.graph.initializer[0].data_type = 122
    elif place == "sequence":
        proto.graph.input[0].type.sequence_type.elem_type.tensor_type.elem_type = 122
    elif place != "attribute":
        getattr(proto.graph, place)[0].type.tensor_type.elem_type = 122
    for source in proto, proto.SerializeToString():
        with pytest.raises(ValueError, match=r"data type 122.*pip install -U onnx"):
            Session(source)
