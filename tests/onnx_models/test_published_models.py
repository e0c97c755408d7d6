import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx_models.building import assert_same, runtime

from lowp.onnx import Session

pytestmark = pytest.mark.model

ROOT = Path(__file__).parents[2]
SENTENCES = ["A man is eating food.", "Someone is having a meal at the table.", "Quarks", "The sky is blue today."]


def script(path):
    return SimpleNamespace(**runpy.run_path(str(ROOT / path)))


@pytest.fixture(scope="module")
def minilm():
    return script("examples/minilm.py")


def test_each_product_in_minilm_equals_int64(minilm, packings):
    path, feeds = minilm.model_path(), minilm.tokenize(SENTENCES)
    products = [node for node in onnx.load(path).graph.node if node.op_type == "MatMulInteger"]
    session = Session(path)
    assert session.lowp_nodes == [node.name for node in products]
    for sentences in (["Other activations, with other zero points."], ["Quarks", "Leptons"]):
        session.run(None, minilm.tokenize(sentences))
    names = [name for node in products for name in (*node.input, *node.output)]
    tensors = dict(zip(names, session.run(names, feeds), strict=True))
    for node in products:
        a, b, a_zero_point, b_zero_point = (tensors[name].astype(np.int64) for name in node.input)
        expected = (a - a_zero_point) @ np.asfortranarray(b - b_zero_point)
        assert_same(tensors[node.output[0]], expected.astype(np.int32))
    assert len(products) == len(packings) == 36


def test_minilm_embeddings_agree_with_onnxruntime(minilm):
    path, feeds = minilm.model_path(), minilm.tokenize(SENTENCES)
    ours, theirs = minilm.embed(Session(path), feeds), minilm.embed(runtime(onnx.load(path)), feeds)
    assert (ours * theirs).sum(axis=1).min() >= 0.99


def test_the_minilm_example_ranks_a_paraphrase_first(minilm, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["minilm.py", *SENTENCES])
    minilm.main()
    heading, *pairs = capsys.readouterr().out.splitlines()
    paraphrase, *unrelated = (float(line.split()[0]) for line in pairs)
    assert "36 matrix products" in heading
    assert len(unrelated) == 5
    assert paraphrase > 0.4 > max(unrelated)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_each_layer_of_resnet18_runs_on_lowp_and_equals_onnxruntime(form):
    benchmark = script("tests/onnx_models/resnet18.py")
    model = benchmark.quantized(benchmark.resnet18(), benchmark.QuantFormat[form])
    session, feeds = Session(model), {"images": benchmark.images(1, seed=1)}
    layers = benchmark.check_layers(model, session, feeds)
    assert len(layers) == 21  # 20 convolutions and the classifier
    assert [name for name, verdict in layers.items() if not verdict.is_equal] == []
    assert sum(verdict.wrapped for verdict in layers.values()) <= 3  # of 5,800 channels
    ours, theirs = session.run(None, feeds)[0], runtime(model).run(None, feeds)[0]
    assert np.corrcoef(ours, theirs)[0, 1] > 0.99


def test_minilm_is_one_graph_with_nothing_in_numpy(minilm, graphs):
    steps = Session(minilm.model_path()).explain(minilm.tokenize(["Quarks"]))
    assert len(graphs) == 1
    assert "NumPy" not in [step.kernel for step in steps]


@pytest.mark.parametrize(("bits", "cosine"), [(8, 0.998), (4, 0.95)])
def test_float_minilm_quantized_at_load_stays_near_floats(minilm, bits, cosine):
    path, feeds = minilm.hf_hub_download(minilm.REPOSITORY, "onnx/model.onnx"), minilm.tokenize(SENTENCES)
    session = Session(path, bits=bits)
    ours, floats = minilm.embed(session, feeds), minilm.embed(runtime(onnx.load(path)), feeds)
    assert (ours * floats).sum(axis=1).min() >= cosine
    assert len(session.lowp_nodes) == 36


def test_fastembed_runs_on_lowp(monkeypatch, capsys):
    example = script("examples/fastembed_on_lowp.py")
    ours, theirs = example.on_lowp(), example.on_onnxruntime()
    assert len(ours.model.model.lowp_nodes) == 36
    assert (np.array(list(ours.embed(SENTENCES))) * list(theirs.embed(SENTENCES))).sum(axis=1).min() >= 0.99
    monkeypatch.setattr(sys, "argv", ["fastembed_on_lowp.py", SENTENCES[0], *SENTENCES[:0:-1]])
    example.main()
    assert capsys.readouterr().out.splitlines()[0].endswith(SENTENCES[1])
