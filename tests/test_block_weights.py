"""`BlockWeights`: from codes, from GGUF and from floats; their size, their files and their errors."""

import json
import pickle
import tracemalloc
from pathlib import Path

import block_problems
import gguf
import numpy as np
import oracle
import pytest
import safetensors.numpy
from block_problems import FORMS, KINDS, PLAIN_FORMS
from draws import Draw

import lowp
from lowp import _storage
from lowp._cli import main

FIXTURE = Path(__file__).parent / "fixtures" / "version2.safetensors"
CODES, ONES = np.zeros((32, 2), np.int8), np.ones((1, 2))


@pytest.mark.parametrize("name", KINDS)
def test_gguf_tensors_lose_nothing_and_stay_small(name):
    raw, kind = block_problems.gguf_bytes(Draw(0), name, 1024, 128), gguf.GGMLQuantizationType[name]
    for given in (raw, raw.tobytes(), np.asfortranarray(raw)):
        w = lowp.BlockWeights.from_gguf(given, name, shape=(128, 1024))
        oracle.assert_same(w.dequantize(), gguf.dequantize(raw, kind).T)
    assert w.nbytes <= lowp.Dense(w).nbytes < 1.07 * raw.nbytes


def test_mxfp4_keeps_scales_that_float16_cannot():
    raw = np.full((3, 17), 0x91, np.uint8)
    raw[:, 0] = 0, 100, 254
    expected = gguf.dequantize(raw, gguf.GGMLQuantizationType.MXFP4).T
    oracle.assert_same(lowp.BlockWeights.from_gguf(raw, "MXFP4", (3, 32)).dequantize(), expected)


@pytest.mark.parametrize("form", PLAIN_FORMS, ids=str)
@pytest.mark.parametrize("shape", [(0, 3), (5, 0), (1, 1), (401, 7)])
def test_dequantize_is_the_formula(form, shape):
    draw = Draw(1)
    parts = block_problems.plain_parts(draw, form, *shape)
    blocks = np.arange(shape[0]) // parts["block_size"]
    expected = parts["scale"].astype(np.float32)[blocks] * parts["codes"].astype(np.float32)
    expected += 0 if parts["offset"] is None else parts["offset"][blocks]
    w = lowp.BlockWeights(**parts | {name: draw.laid_out(parts[name]) for name in ("codes", "scale")})
    oracle.assert_same(pickle.loads(pickle.dumps(w)).dequantize(), expected)
    assert pickle.loads(pickle.dumps(lowp.Dense(w)))(np.ones((2, shape[0]))).shape == (2, shape[1])


def test_an_offset_that_is_a_whole_multiple_of_the_scale_takes_no_memory():
    codes, scale = Draw(0).integers(0, 15, (64, 4)), (Draw(1).fractions((2, 4)) - 0.5).astype(np.float16)
    w = lowp.BlockWeights(codes, scale, -8 * scale, block_size=32)
    oracle.assert_same(w.dequantize(), np.float32(codes - 8) * scale.repeat(32, axis=0))
    assert w.nbytes == codes.size * 4.5 / 8


def test_four_bits_beat_q4_0_in_every_block_at_the_same_size():
    w, kind = np.random.default_rng(0).standard_t(5, (256, 64)).astype(np.float32), gguf.GGMLQuantizationType.Q4_0
    raw, layer = gguf.quantize(w.T.copy(), kind), lowp.Dense(w, bits=4)
    own, theirs = ((found - w) ** 2 for found in (_weights_of(layer), gguf.dequantize(raw, kind).T))
    assert own.sum() < theirs.sum()
    own, theirs = ((squares * np.abs(w)).reshape(8, 32, 64).sum(axis=1) for squares in (own, theirs))
    assert (own <= theirs * 1.0001).all()
    assert own.sum() < 0.93 * theirs.sum()
    assert layer.nbytes == raw.nbytes + 4 * 64


def _weights_of(layer):
    return lowp.BlockWeights._from_arrays(*layer._product.unpack()[0]).dequantize()


@pytest.mark.parametrize(("bits", "block_size"), [(2, 16), (3, 48), (5, None), (7, 2**30), (8, 32)])
@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_floats_of_any_size_are_quantized_to_within_a_step(bits, block_size, size):
    w = np.random.default_rng(bits).uniform(-size, size, (70, 5))
    w[:, 0] = 0
    error = _weights_of(lowp.Dense(w, bits=bits, block_size=block_size)) - w
    assert not error[:, 0].any()
    assert np.sqrt((error**2).mean()) < 0.7 * size / 2**bits


def test_quantizing_holds_less_than_a_copy_of_the_layer():
    w = np.ones((1024, 2048), np.float16)
    tracemalloc.start()
    lowp.Dense(w, bits=4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < w.nbytes


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: lowp.BlockWeights(CODES, ONES, block_size=40), ValueError, "block_size.*multiple of 16.*40"),
        (lambda: lowp.BlockWeights(CODES, ONES, block_size=16), ValueError, r"scale must.*\(2, 2\), not \(1, 2\)"),
        (lambda: lowp.BlockWeights(CODES, ONES, ONES * np.nan, block_size=32), ValueError, "offset must be finite"),
        (lambda: lowp.BlockWeights(ONES, ONES, block_size=32), TypeError, "codes must hold integers"),
        (lambda: lowp.BlockWeights([[-1, 128]], ONES, block_size=32), ValueError, "from -1 to 128"),
        (lambda: lowp.BlockWeights.from_gguf(bytes(18), "Q2_K", (1, 32)), ValueError, "'Q4_0'.*not 'Q2_K'"),
        (lambda: lowp.BlockWeights.from_gguf(bytes(17), "Q4_0", (1, 32)), ValueError, "18 bytes.*not 17"),
        (lambda: lowp.BlockWeights.from_gguf(bytes(18), "Q4_K", (1, 32)), ValueError, "multiple of 256"),
        (lambda: lowp.BlockWeights.from_gguf(b"\xff" * 18, "Q4_0", (1, 32)), ValueError, "scale must be finite"),
        (lambda: lowp.BlockWeights.from_gguf(np.zeros((32, 36), "u1"), "Q4_0", (64, 32)), ValueError, r"\(32, 64\)"),
        (lambda: lowp.Dense(ONES, bits=1), ValueError, "bits must be from 2 to 8"),
        (lambda: lowp.Dense(ONES * np.inf, bits=4), ValueError, "w must be finite"),
        (lambda: lowp.Dense(ONES, [1], bits=4), ValueError, "bias must have"),
        (lambda: lowp.Dense(ONES, bits=4)(ONES), ValueError, r"x must have shape \(\.\.\., 1\)"),
        (lambda: lowp.Dense(lowp.BlockWeights(CODES, ONES, block_size=32), bits=4), ValueError, "leave them out"),
    ],
)
def test_errors_name_the_argument(build, error, message):
    with pytest.raises(error, match=message):
        build()


def fixture_layers():
    """They come from arithmetic alone, so that no change to a random generator can alter them."""
    layers = {}
    for name, k in ("Q4_0", 64), ("Q5_K", 256), ("Q6_K", 256), ("IQ4_NL", 32):
        raw = (np.arange(3 * k // KINDS[name].values * KINDS[name].nbytes) * 37 % 251).astype(np.uint8)
        raw[1::2] &= 0xBF  # so that any float16 is finite
        layers[name] = lowp.Dense(lowp.BlockWeights.from_gguf(raw, name, (3, k)))
    for bits in (2, 3, 8):
        codes, scale = np.arange(150).reshape(50, 3) * 7 % 2**bits, np.arange(6).reshape(2, 3) / 7 - 0.4
        layers[f"{bits} bits"] = lowp.Dense(lowp.BlockWeights(codes, scale, scale[::-1], block_size=48), [1, 2, 3])
    return layers


def test_version_2_loads():
    loaded, expected = lowp.load(FIXTURE), fixture_layers()
    assert list(loaded) == list(expected)
    for name, layer in expected.items():
        oracle.assert_same(_weights_of(loaded[name]), _weights_of(layer))
    zeros = np.zeros(50)
    oracle.assert_same(loaded["8 bits"](zeros), np.float32([1, 2, 3]))


def test_a_file_is_the_same_on_every_kernel_and_keeps_codes_packed(kernel, tmp_path):
    weights = {str(form): block_problems.weights(Draw(0), form, 750, 70) for form in FORMS}
    lowp.save(tmp_path / "file", {name: lowp.Dense(w) for name, w in weights.items()})
    assert (tmp_path / "file").stat().st_size < 1.05 * sum(w.nbytes for w in weights.values())
    with safetensors.safe_open(tmp_path / "file", "numpy") as file:
        assert file.metadata()["version"] == "2"
    for name, layer in lowp.load(tmp_path / "file").items():
        np.testing.assert_equal(tuple(layer._product.unpack()[0]), tuple(weights[name]._arrays))
        assert layer.nbytes <= _storage._packed_bytes(
            _storage._LAYERS["block_dense"], weights[name]._arrays.codes.shape, 1
        )


@pytest.mark.parametrize(
    "change",
    [{"depth": 65}, {"block_size": 16}, {"lowest": 999}, {"scale": None}, {"table": 3}, {"scheme": "other"}],
    ids=str,
)
def test_parts_that_do_not_fit_are_damage(tmp_path, change):
    with safetensors.safe_open(FIXTURE, "numpy") as file:
        metadata = file.metadata()
    text = json.dumps([json.loads(metadata["layers"])[0] | change])
    metadata |= {"layers": text, "crc32": _storage._text_checksum(text)}
    safetensors.numpy.save_file(safetensors.numpy.load_file(FIXTURE), tmp_path / "file", metadata)
    with pytest.raises(ValueError, match="damaged: in layer 'Q4_0'"):
        lowp.load(tmp_path / "file")


def test_a_layer_that_is_all_padding_passes_the_memory_limit(tmp_path):
    empty = lowp.BlockWeights(np.zeros((0, 10**6), np.int8), np.zeros((0, 10**6)), block_size=32)
    with pytest.raises(ValueError, match="almost all padding"):
        lowp.save(tmp_path / "file", {"empty": lowp.Dense(empty)})


@pytest.mark.parametrize("bits", ["4", "8"])
def test_bench_gives_every_library_the_same_layer(capsys, machine, bits):
    main(["bench", "3x64x32", "--bits", bits, "--rounds", "1", "--json"])
    results = json.loads(capsys.readouterr().out)["shapes"][0]["results"]
    assert results.keys() >= {"lowp", "ort"}
    assert all(0 < result["error"] < 0.02 for result in results.values())
