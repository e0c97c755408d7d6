"""`lowp check`."""

import json

import numpy as np
import onnx
import pytest
from onnx_models.building import parsed
from tflite_models import cases
from tflite_models.building import Model

from lowp._bench import environment
from lowp._bench.runtimes import RUNTIMES
from lowp._cli import main

TWO_LAYERS = """m (uint8[1, 2, 5, 5] x) => (uint8[1, 3, 5, 4] z) {
    y = QLinearConv(x, one, middle, w, tiny, zero, one, middle, bias)
    z = QLinearMatMul(y, one, middle, b, small, middle, one, middle)
}"""


def checked(capsys, *arguments):
    status = main(["check", *map(str, arguments), "--json"])
    return status, json.loads(capsys.readouterr().out)["layers"]


@pytest.mark.parametrize(("weight", "bias"), [(64, 0), (65, 0), (64, 2**31 - 1)])
def test_each_risk_and_the_channel_that_onnxruntime_wraps(tmp_path, capsys, weight, bias):
    scales = {"one": np.float32(1), "tiny": np.float32(2**-25), "small": np.float32(0.01)}
    codes = {"middle": np.uint8(128), "zero": np.int8(0), "b": np.arange(20, dtype=np.uint8).reshape(5, 4)}
    layer = {"w": np.full((3, 2, 1, 1), weight, np.int8), "bias": np.int32([0, bias, 0])}
    onnx.save(parsed(TWO_LAYERS, **scales, **codes, **layer), path := tmp_path / "m.onnx")
    status, (conv, product) = checked(capsys, path, "--peers", "onnxruntime")
    wrapping, result = [1] if bias else [], conv["results"]["onnxruntime"]
    assert (status, conv["can_saturate"], conv["wrapping_channels"]) == (bool(bias), weight > 64, wrapping)
    assert (result["channels"], "even+wrapped_sum" in result["causes"]) == (wrapping, bool(bias))
    assert (product["can_saturate"], product["results"]["onnxruntime"]["differing"]) == (False, 0)
    assert main(["check", str(path), "--peers", "onnxruntime"]) == status
    assert ("in channels 1: " in capsys.readouterr().out) == bool(bias)


@pytest.fixture
def tflite_file(tmp_path):
    m = Model()
    x = m.random_input("int8", (1, 40, 40, 4))
    options = cases.window("Conv2DOptions", cases.SAME, (1, 1), (1, 1))
    y = m.tensor("int8", *m.coding("int8", 4), shape=(1, 40, 40, 16))  # XNNPACK needs the shape
    m.add("CONV_2D", [x, *cases.weights(m, x, (16, 3, 3, 4), 0, 36, "plain")], y, options)
    m.add("FULLY_CONNECTED", [y, *cases.weights(m, y, (8, 16), 0, 16, "plain")], m.result("int8"))
    (path := tmp_path / "m.tflite").write_bytes(bytes(m))
    return path


def test_the_risks_need_no_runtime(tflite_file, capsys):
    status, layers = checked(capsys, tflite_file, "--peers", "none")
    found = [(row["operator"], row["outputs"], row["can_saturate"], row["can_wrap"]) for row in layers]
    assert (status, found) == (0, [("CONV_2D", 25600, True, False), ("FULLY_CONNECTED", 12800, True, False)])
    assert main(["check", str(tflite_file), "--peers", "onnxruntime"]) == 1
    assert "does not read .tflite" in capsys.readouterr().err


def test_litert_is_one_code_away_for_its_rounding(tflite_file, capsys):
    pytest.importorskip("ai_edge_litert")
    status, layers = checked(capsys, tflite_file, "--peers", "litert")
    conv, dense = (row["results"]["litert"] for row in layers)
    assert (status, conv["largest"], "even" in conv["causes"]) == (0, 1, True)
    assert dense["largest"] <= 1


def dynamic_range_file(folder):
    """One large input makes the codes coarse, and its weights of 0 keep the outputs' range small."""
    m = Model()
    x = m.floats((1, 64)) + 3
    x[0, 0], w = 40, np.random.default_rng(0).integers(-127, 128, (32, 64), np.int8)
    w[:, 0] = 0
    m.add("FULLY_CONNECTED", [m.input(x), m.constant(w, 0.01, 0), None], m.tensor("float32", shape=(1, 32)))
    (folder / "m.tflite").write_bytes(bytes(m))
    np.save(folder / "x.npy", x)
    return [folder / "m.tflite", "--input", folder / "x.npy"], x @ w.T * np.float32(0.01)


def test_litert_may_quantize_a_dynamic_range_layer_s_input_otherwise(tmp_path, capsys):
    pytest.importorskip("ai_edge_litert")
    status, (layer,) = checked(capsys, *dynamic_range_file(tmp_path)[0], "--peers", "litert")
    assert (status, layer["results"]["litert"]["differing"]) == (0, 0)


def test_a_device_may_too_but_a_fault_in_its_floats_is_found(tmp_path, capsys):
    arguments, unquantized = dynamic_range_file(tmp_path)
    assert main(["dump", str(arguments[0]), str(arguments[2]), "-o", str(tmp_path / "vectors")]) == 0
    (layer,) = json.loads((tmp_path / "vectors" / "manifest.json").read_text())["layers"]
    (device := tmp_path / "device").mkdir()
    for faults in (0, 1):
        unquantized[0, 5] += faults * np.ptp(unquantized) / 2
        np.save((device / layer["files"]["output"]).with_suffix(".npy"), unquantized)
        capsys.readouterr()
        status, (row,) = checked(capsys, *arguments, "--device", device)
        assert (status, row["results"]["device"]["differing"]) == (faults, faults)


def chain(folder, names):
    nodes = " ".join(f"y{index} = MatMulInteger(a, b)" for index in range(len(names)))
    outputs = ", ".join(f"int32[1, 2] y{index}" for index in range(len(names)))
    model = parsed(f"m (uint8[1, 2] a) => ({outputs}) {{ {nodes} }}", b=np.eye(2, dtype=np.int8))
    for node, name in zip(model.graph.node, names, strict=True):
        node.name = name
    onnx.save(model, path := folder / "m.onnx")
    return str(path)


def test_long_names_stay_distinct(tmp_path, capsys):
    alike = [f"{'encoder/' * 5}layer_{index}{'/attention' * 4}" for index in (1, 10)]
    assert main(["check", chain(tmp_path, [*alike, "x" * 99]), "--peers", "onnxruntime"]) == 0
    output = capsys.readouterr().out
    assert [line.split()[0] for line in output.splitlines()[1:4]] == [*alike, "x" * 20 + "..." + "x" * 20]
    assert "3 of 3 layers on onnxruntime" in output


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_it_fails_if_no_runtime_is_installed(tmp_path, capsys, monkeypatch, flags):
    monkeypatch.setattr(environment, "lacking", lambda package: package)
    assert main(["check", chain(tmp_path, ["layer"]), *flags]) == 1
    assert "pip install onnxruntime" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [[], ["--peers", "onnxruntime"]])
def test_it_fails_if_every_layer_is_refused(tmp_path, capsys, monkeypatch, flags):
    for name in ("onnxruntime", "openvino"):
        monkeypatch.setitem(RUNTIMES, name, RUNTIMES[name]._replace(loader=lambda path: 1 / 0))
    assert main(["check", chain(tmp_path, ["layer"]), *flags]) == 1
    assert "'layer' on onnxruntime: division by zero" in capsys.readouterr().err


@pytest.mark.parametrize("peers", ["none", "onnxruntime"])
def test_it_fails_if_every_layer_is_in_a_subgraph(tmp_path, capsys, peers):
    text = """m (bool c, uint8[1, 2] a) => (int32[1, 2] y) { y = If(c) <
        then_branch = t () => (int32[1, 2] p) { p = MatMulInteger(a, b) },
        else_branch = e () => (int32[1, 2] q) { q = MatMulInteger(a, b) }> }"""
    onnx.save(parsed(text, b=np.eye(2, dtype=np.int8)), path := tmp_path / "m.onnx")
    assert main(["check", str(path), "--peers", peers]) == 1
    assert "subgraph" in capsys.readouterr().err


@pytest.mark.model
def test_the_channels_that_onnxruntime_wraps_in_the_published_resnet18(tmp_path, capsys):
    from onnx_models import resnet18

    onnx.save(resnet18.quantized(resnet18.resnet18(), resnet18.QuantFormat.QDQ), path := tmp_path / "m.onnx")
    status, layers = checked(capsys, path, "--peers", "onnxruntime")
    differing = [row for row in layers if row["results"]["onnxruntime"]["differing"]]
    assert (status, len(layers)) == (1, 21)
    for row in differing:
        result = row["results"]["onnxruntime"]
        assert "even+wrapped_sum" in result["causes"]
        assert set() < set(result["channels"]) <= set(row["wrapping_channels"])
