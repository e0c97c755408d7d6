"""`lowp dump` and `lowp check --device`, with a testbench that knows only the manifest and an independent device."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from device_model import Device
from onnx_models.building import codes, parsed, scales
from tflite_models import cases
from tflite_models.building import Model, on_litert, table

import lowp
from lowp._cli import main


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command line beside m.tflite and x.npy, and gives its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    m = Model()
    x = m.random_input("int8", (1, 12, 12, 3))
    strided = cases.window("Conv2DOptions", cases.SAME, (2, 2), (1, 1), FusedActivationFunction=1)
    a = m.add("CONV_2D", [x, *cases.weights(m, x, (6, 3, 3, 3), 0, 27, "plain")], m.result("int8"), strided)
    depthwise = cases.window("DepthwiseConv2DOptions", cases.SAME, (1, 1), (1, 1), DepthMultiplier=1)
    b = m.add("DEPTHWISE_CONV_2D", [a, *cases.weights(m, a, (1, 3, 3, 6), 3, 9, "plain")], m.result("int8"), depthwise)
    c = m.add("ADD", [a, b], m.result("int8", 6), table("AddOptions"))
    pointwise = cases.window("Conv2DOptions", cases.VALID, (1, 1), (1, 1))
    d = m.add("CONV_2D", [c, *cases.weights(m, c, (5, 1, 1, 6), 0, 6, "plain")], m.result("int8"), pointwise)
    m.add("FULLY_CONNECTED", [d, *cases.weights(m, d, (4, 30), 0, 30, "plain")], m.result("int8"))
    Path("m.tflite").write_bytes(bytes(m))
    np.save("x", m.feeds[x.name])
    return lambda line: (main(shlex.split(line)), *capsys.readouterr())


def manifest(folder="vectors"):
    return json.loads(Path(folder, "manifest.json").read_text())["layers"]


def load(layer, role, folder="vectors"):
    path, described = Path(folder, layer["files"][role]), layer["tensors"][role]
    dtype = np.dtype(described["dtype"])
    if path.suffix == ".npy":
        return np.load(path)
    if path.suffix == ".hex":
        values = np.frombuffer(bytes.fromhex(path.read_text()), dtype.newbyteorder(">"))
    else:
        values = np.fromfile(path, dtype) if path.suffix == ".bin" else np.loadtxt(path, dtype, delimiter=",")
    return values.astype(dtype).reshape(described["shape"])


def programmed(layer):
    w = load(layer, "weights")
    return Device(
        w.transpose(3, 1, 2, 0) if layer["options"].get("weights_axes") == "1HWO" else w,
        *(load(layer, role) for role in ("bias", "multiplier", "right_shift")),
        layer["input_zero_point"],
        layer["output_zero_point"],
        layer["clamp"],
        layer["stride"][0],
        layer["padding"],
        layer["groups"],
    )


def write_output(layer, y, folder="device"):
    Path(folder).mkdir(exist_ok=True)
    words = "".join(f"{code & 255:02x}\n" for code in y.ravel().tolist())
    Path(folder, layer["files"]["output"]).with_suffix(".hex").write_text(f"// 0x00000000\n{words}")


def added(layer, a, b):
    """The device leaves a sum to software."""
    m = Model()
    x, y, z = (
        [layer["tensors"][role][key] for key in ("scale", "zero_point")] for role in ("input", "input_1", "output")
    )
    m.add("ADD", [m.input(np.int8(a), *x), m.input(np.int8(b), *y)], m.tensor("int8", *z), table("AddOptions"))
    return lowp.tflite.Session(bytes(m)).run(None, m.feeds)[0]


def simulate(faults, *, chained=True):
    """Runs the first four operators. `faults` maps a place to a function from the right device to the faulty one."""
    held = {}
    for place, layer in enumerate(manifest()[:4]):
        roles = [role for role in ("input", "input_1") if role in layer["files"]]
        x = [held.get(layer["tensors"][role]["name"], load(layer, role)) for role in roles]
        y = added(layer, *x) if len(x) == 2 else faults.get(place, Device.but)(programmed(layer))(*x)
        held |= {layer["tensors"]["output"]["name"]: y} if chained else {}
        write_output(layer, y)


def checked(cli, model="m.tflite"):
    status, output, _ = cli(f"check {model} --input x.npy --device device --json")
    report = json.loads(output)
    return status, report["first_difference"], [row["results"].get("device") for row in report["layers"]]


@pytest.mark.parametrize("form", ["npy", "hex", "raw", "csv"])
def test_a_device_that_is_programmed_from_the_dump_gives_its_outputs_and_sums(cli, form):
    assert cli(f"dump m.tflite x.npy -o vectors --format {form}")[0] == 0
    layers = manifest()
    assert [one["operator"] for one in layers] == ["CONV_2D", "DEPTHWISE_CONV_2D", "ADD", "CONV_2D", "FULLY_CONNECTED"]
    assert {path.name for path in Path("vectors").iterdir()} == {"manifest.json"}.union(
        *(one["files"].values() for one in layers)
    )
    for layer in (layers[0], layers[1], layers[3]):
        device, x = programmed(layer), load(layer, "input")
        np.testing.assert_array_equal(device(x), load(layer, "output"))
        ones = np.ones_like(device.bias, int)
        unscaled = device.but(multiplier=2**31 * ones, right_shift=0 * ones, y_zero_point=0, clamp=(-(2**31), 2**31))
        np.testing.assert_array_equal(unscaled(x), load(layer, "sums"))
    dense = layers[4]
    x = load(dense, "input").reshape(-1, 30).astype(int) - dense["input_zero_point"]
    np.testing.assert_array_equal(x @ load(dense, "weights").T + load(dense, "bias"), load(dense, "sums"))
    np.testing.assert_allclose(
        load(dense, "multiplier") / 2.0 ** (31 + load(dense, "right_shift")), load(dense, "scale")
    )
    assert layers[0]["options"]["fused_activation_function"] == "RELU"
    assert cli("check m.tflite --input x.npy --device vectors")[0] == 0


def test_the_dump_holds_litert_s_tensors(cli):
    cli("dump m.tflite x.npy -o vectors")
    names = [layer["tensors"]["output"]["name"] for layer in manifest()]
    for layer, y in zip(
        manifest(), on_litert(Path("m.tflite").read_bytes(), {"t0": np.load("x.npy")}, names), strict=True
    ):
        np.testing.assert_array_equal(load(layer, "output"), y, strict=True)


@pytest.mark.parametrize("chained", [True, False], ids=["whole model", "layer by layer"])
@pytest.mark.parametrize(
    ("place", "fault", "value", "plant"),
    [
        (0, "misplaced_padding", "((1, 0), (1, 0))", lambda device: device.but(padding=((1, 0), (1, 0)))),
        (0, "narrow_sum", "wraps in 16 bits", lambda device: device.but(sum_bits=16)),
        (1, "no_bias", "no_bias", lambda device: device.but(bias=0 * device.bias)),
        (3, "shift", "by 1", lambda device: device.but(right_shift=device.right_shift + 1)),
        (1, "layout", "(0, 3, 1, 2)", lambda device: lambda x: device(x).transpose(0, 3, 1, 2).reshape(x.shape)),
    ],
)
def test_the_faulty_layer_is_named_and_no_later_one(cli, chained, place, fault, value, plant):
    cli("dump m.tflite x.npy -o vectors")
    simulate({place: plant}, chained=chained)
    status, first, results = checked(cli)
    assert (status, first, results[4]) == (1, manifest()[place]["name"], None)
    assert [bool(result["differing"]) for result in results[:4]] == [other == place for other in range(4)]
    assert f"double+{fault}" in results[place]["causes"]
    status, output, errors = cli("check m.tflite --input x.npy --device device")
    assert (status, value in output, f"is {place:03}, " in output, fault in errors) == (1, True, True, True)


def test_a_second_fault_is_found_behind_the_first_and_behind_a_missing_file(cli):
    cli("dump m.tflite x.npy -o vectors")
    simulate({0: lambda device: device.but(rounding="floor"), 3: lambda device: device.but(x_zero_point=0)})
    Path("device/002_add_output.hex").unlink()
    status, _, (first, second, missing, last, _) = checked(cli)
    assert (status, first["largest"], second["differing"], missing) == (1, 1, 0, None)
    assert "floor" in first["causes"]
    assert last["values"] == {"input_zero_point": "the input's zero point is 0"}


def test_a_fault_that_no_file_shows_is_not_blamed_on_the_next_layer(cli):
    cli("dump m.tflite x.npy -o vectors")
    simulate({1: lambda device: device.but(sum_bits=12)})
    for name in ("001_depthwise_conv_2d_output.hex", "002_add_output.hex"):
        Path("device", name).unlink()
    assert "may be in an earlier layer" in cli("check m.tflite --input x.npy --device device")[1]


def test_an_operator_that_is_no_product_is_checked_too(cli):
    cli("dump m.tflite x.npy -o vectors")
    layer = manifest()[2]
    write_output(layer, load(layer, "output").transpose(0, 3, 1, 2))
    assert checked(cli)[2][2]["causes"] == ["layout"]
    write_output(layer, load(layer, "output") ^ 1)
    status, first, results = checked(cli)
    assert (status, first, results[2]["differing"], results[2]["causes"]) == (1, layer["name"], 216, [])


QDQ = """m (float[1, 3, 9, 9] x) => (float[1, 4, 2, 2] out) {
    x_codes = QuantizeLinear(x, x_scale, x_zero)
    x_real = DequantizeLinear(x_codes, x_scale, x_zero)
    w_real = DequantizeLinear<axis = 0>(w, w_scale)
    bias_real = DequantizeLinear<axis = 0>(bias, bias_scale)
    y = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x_real, w_real, bias_real)
    positive = Relu(y)
    y_codes = QuantizeLinear(positive, y_scale, y_zero)
    y_real = DequantizeLinear(y_codes, y_scale, y_zero)
    z = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(y_real)
    z_codes = QuantizeLinear(z, y_scale, y_zero)
    out = DequantizeLinear(z_codes, y_scale, y_zero)
}"""


def test_a_qdq_model_is_dumped_and_checked_from_codes_to_codes(cli):
    random = np.random.default_rng(0)
    x_scale, w_scale = np.float32(0.02), scales(random, 4, 0.002)
    constants = {"x_scale": x_scale, "x_zero": np.int8(5), "y_scale": np.float32(0.02), "y_zero": np.int8(-20)}
    constants |= {"w": codes(random, (4, 3, 3, 3), np.int8), "w_scale": w_scale, "bias_scale": x_scale * w_scale}
    onnx.save(parsed(QDQ, **constants, bias=np.int32([9000, -5000, 100, 7000])), "m.onnx")
    np.save("x", random.normal(size=(3, 9, 9)))
    assert cli("dump m.onnx x.npy -o vectors --format hex")[0] == 0
    _, conv, pool, _ = layers = manifest()
    assert [layer["operator"] for layer in layers] == ["QuantizeLinear", "Conv", "MaxPool", "DequantizeLinear"]
    assert (conv["clamp"], conv["rounding"], pool["tensors"]["input"]["zero_point"]) == ([-20, 127], "even", -20)
    assert cli("check m.onnx --input x.npy --device vectors --peers onnxruntime")[0] == 0
    device = programmed(conv)
    device = device.but(w=device.w.transpose(0, 2, 3, 1), rounding="single", sum_bits=16, overflow="saturates")
    y = device(load(conv, "input").transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    write_output(conv, y)
    write_output(pool, y[..., :4, :4].reshape(4, 2, 2, 2, 2).max(axis=(2, 4)))
    status, first, results = checked(cli, "m.onnx")
    assert (status, first, results[2]["differing"]) == (1, "y", 0)
    assert "saturates in 16 bits" in results[1]["values"]["narrow_sum"]


def test_a_product_of_two_activations_has_sums_and_causes(cli):
    onnx.save(parsed("m (int8[2, 9, 9] x) => (int32[2, 9, 9] y) { y = MatMulInteger(x, x) }"), "m.onnx")
    np.save("x", x := codes(np.random.default_rng(0), (2, 9, 9), np.int8))
    cli("dump m.onnx x.npy -o vectors")
    np.testing.assert_array_equal(load(manifest()[0], "sums"), x.astype(int) @ x)
    Path("device").mkdir()
    np.save("device/000_matmulinteger_output", (x.astype(int) @ x).astype(np.int16))
    assert checked(cli, "m.onnx")[2][0]["values"] == {"narrow_sum": "the sum wraps in 16 bits"}


@pytest.mark.parametrize(
    ("flags", "files", "message"),
    [
        ("--device device", {}, "add --input for ['t0']"),
        ("--input x.npy --device nowhere", {}, "'nowhere' cannot be read"),
        ("--input x.npy --device device", {"layer0.hex": "00"}, "such as 000_conv_2d_output.hex"),
        (
            "--input x.npy --device device",
            {"000_conv_2d_output.hex": "00\n01\n"},
            "has 2 values, but that output has 216",
        ),
        ("--input x.npy --device device", {"000_conv_2d_output.hex": "00\nxx\n"}, "line 2"),
        (
            "--input x.npy --device device",
            {"000_conv_2d_output.hex": "", "000_conv_2d_output.csv": ""},
            "several files",
        ),
    ],
)
def test_a_check_that_cannot_compare_fails_and_says_why(cli, flags, files, message):
    Path("device").mkdir()
    for name, text in files.items():
        Path("device", name).write_text(text)
    status, _, errors = cli(f"check m.tflite {flags}")
    assert (status, message in errors) == (1, True), errors


def test_a_failed_dump_leaves_the_earlier_one_whole(cli, monkeypatch):
    cli("dump m.tflite x.npy -o vectors")
    shutil.copytree("vectors", "before")
    np.save("other", ~np.load("x.npy"))
    np.save("two", np.load("x.npy").repeat(2, 0))
    assert "give one sample" in cli("dump m.tflite two.npy -o vectors")[2]
    assert "is a file" in cli("dump m.tflite x.npy -o two.npy")[2]
    monkeypatch.setattr(json, "dumps", lambda *_, **__: open("a full disk"))  # noqa: SIM115
    assert cli("dump m.tflite other.npy -o vectors")[0] == 1
    found, expected = (
        {path.name: path.read_bytes() for path in Path(name).iterdir()} for name in ("vectors", "before")
    )
    assert found == expected
