"""Every tensor has the bits of LiteRT's reference kernels."""

import json
import platform
import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import tflite
from tflite_models import cases, record
from tflite_models.building import Model, on_litert, table

import lowp
from lowp.tflite._translate import CONTROL
from lowp.tflite._translators import KINDS

ROOT = Path(__file__).parents[2]
PUBLISHED = ROOT.parent / "shared" / "models"
RECORDED = json.loads(record.PATH.read_text())
on_x86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="LiteRT's floats differ elsewhere")


def run(model):
    session = lowp.tflite.Session(bytes(model))
    return [y for feeds in model.feeds_in_turn() for y in session.run([y.name for y in model.results], feeds)]


@pytest.mark.parametrize("name", cases.EXACT)
def test_a_case_gives_the_bits_recorded_from_litert(name):
    for seed, recorded in zip(record.SEEDS, RECORDED[name].split(), strict=True):
        model = cases.build(name, seed)
        found = run(model)
        if record.digest(found) != recorded:
            if find_spec("ai_edge_litert"):  # it can show where they differ
                for y, ours, theirs in zip(model.results * model.runs, found, record.expected(name, seed), strict=True):
                    np.testing.assert_array_equal(ours, theirs, y.name, strict=True)
            pytest.fail(f"seed {seed} differs from its record; if the case has changed, see record.py")


@pytest.mark.parametrize("name", [name for name in cases.CASES if name not in cases.EXACT])
def test_a_case_of_floats_is_close_to_litert(name):
    expected, model = record.expected(name, 0), cases.build(name)
    for y, ours, theirs in zip(model.results * model.runs, run(model), expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-5, err_msg=y.name)


@on_x86
def test_the_records_are_what_litert_gives():
    assert {name: record.digest(record.expected(name, 0)) for name in cases.EXACT} == {
        name: digests.split()[0] for name, digests in RECORDED.items()
    }


def test_the_cases_and_the_docs_cover_every_operator():
    kinds = {"CUSTOM" if kind.startswith("custom") else kind for kind in (*KINDS, *CONTROL)}
    tested = {code.fields["BuiltinCode"] for name in cases.CASES for code in cases.build(name).codes}
    assert tested == {getattr(tflite.BuiltinOperator, kind) for kind in kinds}
    rows = re.findall(
        r"^\| (.*?) \|",
        (ROOT / "docs" / "tflite.md").read_text("utf-8").split("## Operators")[1].split("\n## ")[0],
        re.M,
    )
    assert set(re.findall(r"\b[A-Z][A-Z\d_]+\b", " ".join(rows))) == kinds - {"CUSTOM"}


def test_int4_depthwise_weights_equal_the_same_values_in_int8():
    m = Model()
    x, values = m.random_input("int16", (1, 5, 5, 3)), m.codes_of("int8", (1, 3, 3, 3)) >> 4
    options = cases.window("DepthwiseConv2DOptions", cases.SAME, (1, 1))
    for int4 in (True, False):
        m.add("DEPTHWISE_CONV_2D", [x, m.constant(values, 0.03, int4=int4)], options=options)
    packed, plain = lowp.tflite.Session(bytes(m)).run(None, m.feeds)
    assert len(np.unique(plain)) > 50
    np.testing.assert_array_equal(packed, plain)


def test_a_softmax_too_long_for_litert_rounds_to_the_lowest_code():
    m = Model()
    values = np.zeros((2, 2000), np.int8)
    values[1, 7] = 127
    m.add("SOFTMAX", [m.input(values, 0.2)], m.tensor("int8", 2**-8, -128), table("SoftmaxOptions", Beta=1))
    (y,) = lowp.tflite.Session(bytes(m)).run(None, m.feeds)
    np.testing.assert_array_equal(y, np.where(values, 127, -128))


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="no published models")
@pytest.mark.parametrize("name", ["anomaly", "keyword_spotting", "resnet8", "mobilenet_v2"])
def test_every_tensor_of_a_published_model(name):
    content = (PUBLISHED / f"{name}.tflite").read_bytes()
    session = lowp.tflite.Session(content)
    (port,) = session.get_inputs()
    feeds = {port.name: Model().codes_of(port.dtype, [size or 1 for size in port.shape])}
    graph = tflite.Model.GetRootAs(content).Subgraphs(0)
    names = [graph.Tensors(graph.Operators(i).Outputs(0)).Name().decode() for i in range(graph.OperatorsLength())]
    for name, ours, theirs in zip(names, session.run(names, feeds), on_litert(content, feeds, names), strict=True):
        np.testing.assert_array_equal(ours, theirs, name, strict=True)


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="no published models")
@pytest.mark.parametrize("name", ["conv0", "conv1", "transpose_conv0"])
def test_a_published_16_bit_layer_gives_its_golden_output(name):
    def values(role):
        (path,) = (PUBLISHED / "int16").glob(f"{name}_{role}*.csv")
        return np.array(re.findall(r"-?\d+", path.read_text()), np.int16)

    session = lowp.tflite.Session(PUBLISHED / "int16" / f"{name}.tflite")
    port = session.get_inputs()[-1]
    (y,) = session.run(None, {port.name: values("input").reshape(port.shape)})
    np.testing.assert_array_equal(y.ravel(), values("golden"))
