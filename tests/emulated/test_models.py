"""Whole models give the host's bits on each emulated CPU. LOWP_MOBILENET may name a MobileNetV2 .tflite to add."""

import os
from pathlib import Path

import numpy as np
import pytest
from emulated.launch import ONLY_IF_ASKED, emulate

from lowp._bench.feeds import random_feeds
from lowp._model_files import open_session

pytestmark = ONLY_IF_ASKED
ARM_CPUS = ["cortex-a53", "cortex-a76", "max"]
RUN_EACH = """
import sys
from lowp._cli import main
for model, feeds, results in zip(*[iter(sys.argv[1:])] * 3):
    assert main(["run", model, feeds, "-o", results]) == 0
"""


def check_bits(cpu, folder, feeds_by_model):
    files = {model: (folder / f"{model.stem}-in.npz", folder / f"{model.stem}-out.npz") for model in feeds_by_model}
    for model, feeds in feeds_by_model.items():
        np.savez(files[model][0], **feeds)
    emulate(cpu, "-c", RUN_EACH, *(path for model, pair in files.items() for path in (model, *pair)))
    for model, feeds in feeds_by_model.items():
        session = open_session(model)
        assert [step.operators for step in session.explain(feeds) if not step.native] == []
        with np.load(files[model][1]) as found:
            for port, expected in zip(session.get_outputs(), session.run(None, feeds), strict=True):
                assert len(np.unique(expected)) > 3, f"{model.name} saturates, which would hide a difference"
                np.testing.assert_array_equal(found[port.name], expected, strict=True, err_msg=model.name)
                assert found[port.name].tobytes() == expected.tobytes()


@pytest.mark.parametrize("cpu", [*ARM_CPUS, "Nehalem", "Haswell"])
def test_small_models(cpu, tmp_path):
    from emulated.small_models import BUILDERS

    check_bits(cpu, tmp_path, {tmp_path / name: build(tmp_path / name) for name, build in BUILDERS.items()})


@pytest.mark.model
@pytest.mark.parametrize("cpu", ARM_CPUS)
def test_minilm(cpu, tmp_path):
    from huggingface_hub import hf_hub_download

    path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))
    ids = np.random.default_rng(0).integers(2000, 9000, (1, 11))
    feeds = {"input_ids": ids, "attention_mask": np.int64([[1] * 9 + [0] * 2]), "token_type_ids": np.zeros_like(ids)}
    check_bits(cpu, tmp_path, {path: feeds})


@pytest.mark.skipif(not os.environ.get("LOWP_MOBILENET"), reason="set LOWP_MOBILENET to a MobileNetV2 .tflite")
@pytest.mark.parametrize("cpu", ARM_CPUS)
def test_mobilenet(cpu, tmp_path):
    path = Path(os.environ["LOWP_MOBILENET"]).resolve()
    check_bits(cpu, tmp_path, {path: random_feeds(open_session(path).get_inputs(), {}, seed=0)})
