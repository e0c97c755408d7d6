"""Published models give the session's bits here and on emulated Arm CPUs. It needs qemu-user and a cross compiler."""

import platform

import numpy as np
import pytest
from emulated.launch import ONLY_IF_ASKED, PROJECT
from export.bounds import check_bounds
from export.linking import KERNELS_HERE, RESET, Program, export, macro, replies, size_flags

from lowp._bench.feeds import random_feeds
from lowp._model_files import open_session

pytestmark = ONLY_IF_ASKED
PUBLISHED = PROJECT.parent / "shared" / "models"
# Each Arm kernel, the oldest CPU that runs it, and one that does not.
ARM = {
    "neon": ("cortex-a53", None),
    "neon_dot": ("cortex-a76", "cortex-a72"),
    "neon_i8mm": ("max,sve=off,sme=off,pauth=off", "cortex-a76"),
}


def tflite_model(name, runs):
    if not (PUBLISHED / name).exists():
        pytest.skip(f"needs {PUBLISHED / name}")
    ports = open_session(PUBLISHED / name).get_inputs()
    return PUBLISHED / name, [random_feeds(ports, {}, seed) for seed in range(runs)]


def mobilenet():
    return tflite_model("mobilenet_v2.tflite", 1)


def streaming():
    path, turns = tflite_model("more/noise_suppression.tflite", 10)
    return path, [*turns, RESET, *turns[::-1]]


def minilm():
    from huggingface_hub import hf_hub_download

    ids = np.random.default_rng(0).integers(2000, 9000, (1, 11))
    feeds = {"input_ids": ids, "attention_mask": np.int64([[1] * 9 + [0] * 2]), "token_type_ids": np.zeros_like(ids)}
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), [feeds]


@pytest.fixture(scope="module", params=[mobilenet, streaming, pytest.param(minilm, marks=pytest.mark.model)])
def case(request):
    path, stream = request.param()
    session = open_session(path)
    results = session.run(None, stream[0])
    expected = replies(session, [RESET, *stream])
    assert len(set(expected[-1][1])) > 20, "the model saturates, which would hide a difference"
    return path, session, [RESET, *stream], results, expected


@pytest.mark.parametrize("name", [*KERNELS_HERE, *ARM])
def test_the_sessions_bits(case, name, tmp_path):
    path, session, stream, results, expected = case
    cpu, older_cpu = ARM.get(name, (None, None))
    triple = f"{'aarch64' if cpu else platform.machine()}-linux-gnu"
    export(path, tmp_path, "--target", triple, "--kernel", name, *size_flags(stream[1]))
    check_bounds(tmp_path, session, stream[1], triple, name)
    program = Program(tmp_path, stream[1], results, cpu and "aarch64")
    assert program.run(stream, cpu=cpu) == expected
    assert program.run(stream, threads=3, cpu=cpu) == expected
    if older_cpu:
        assert program.run(stream[:2], cpu=older_cpu)[0][0] == int(macro(tmp_path, "NET_UNSUPPORTED_CPU"))
