"""`diagnose`, on devices written out here and on real ones; and the place that an OverflowError names."""

import math
import platform
import re
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from child import run_python

import lowp
from lowp._bench.peers import PEERS
from lowp._bench.workload import ProductShape, Workload

RANDOM = np.random.default_rng(0)
A, B = RANDOM.integers(0, 256, (200, 41), np.uint8), RANDOM.integers(-128, 128, (41, 12), np.int8)
RAW = A.astype(np.int64) @ B
on_x86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="these are x86's kernels")

STEPS, SCALES, BIAS = np.arange(-128, 128, dtype=np.int8)[:, None], [0.25, 0.001003], [0, 120_100]
ONES, PROBE_SUMS = np.ones((1, 2), np.int8), STEPS + np.array(BIAS)


def on_device(rounding, sums, scales):
    if rounding in ("floor", "toward_zero"):
        whole = math.floor if rounding == "floor" else math.trunc
        return np.array([[whole(int(n) * Fraction(s)) for n, s in zip(row, scales, strict=True)] for row in sums])
    build = lowp.FloatScale if rounding in ("even", "away") else lowp.FixedPoint.from_scale
    return lowp.requantize(sums, build(scales, rounding=rounding))


@pytest.mark.parametrize("rounding", ["double", "double_up", "single", "q15", "even", "away", "floor", "toward_zero"])
@pytest.mark.parametrize("stage", [lowp.FixedPoint.from_scale(SCALES), lowp.FloatScale(SCALES)], ids=["fixed", "float"])
def test_the_probe_names_each_rounding_and_no_other(rounding, stage):
    layer = lowp.prepare(ONES, bias=BIAS, output=stage)
    report = lowp.diagnose(on_device(rounding, PROBE_SUMS, SCALES), layer, STEPS, scale=SCALES)
    assert (report.causes, report.exact) == ([rounding], rounding == stage.rounding)
    assert f"Cause: {rounding}." in str(report)


def faults(report):
    return {cause.partition("+")[2] for cause in report.causes}


def test_saturating_pairs_and_the_first_place():
    products = np.pad(A[:, :, None].astype(np.int64) * B, [(0, 0), (0, 1), (0, 0)])
    sums = (products[:, ::2] + products[:, 1::2]).clip(-(2**15), 2**15 - 1).sum(axis=1)
    report = lowp.diagnose(sums, lowp.prepare(B), A)
    assert faults(report) == {"saturating_pairs"}
    row, column = np.argwhere(sums != RAW)[0]
    assert f"{(sums != RAW).sum():,} of 2,400 results differ" in str(report)
    assert f"at [{row}, {column}]: observed {sums[row, column]}, expected {RAW[row, column]}" in str(report)


@pytest.mark.parametrize(
    ("fault", "held"),
    [
        ("wrapped_sum", lambda sums: sums.astype(np.int32)),
        ("saturated_sum", lambda sums: sums.clip(-(2**31), 2**31 - 1)),
        ("float32_sum", lambda sums: sums.astype(np.float32)),
    ],
)
def test_faults_of_a_sum_that_the_layer_refuses(fault, held):
    report = lowp.diagnose(held(RAW + 2**31 - 9), lowp.prepare(B, bias=[2**31 - 9] * 12), A)
    assert (faults(report), report.exact) == ({fault}, False)
    assert "OverflowError" in str(report)


def test_a_wrapped_sum_behind_a_fixed_point_stage():
    stage = lowp.FixedPoint.from_scale(2**-25)
    observed = lowp.requantize((RAW + 2**31 - 9).astype(np.int32), stage)
    assert (
        "double+wrapped_sum" in lowp.diagnose(observed, lowp.prepare(B, bias=[2**31 - 9] * 12, output=stage), A).causes
    )


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_zero_padding(groups):
    x, w = RANDOM.integers(0, 256, (2, 7, 6, 6), np.uint8), RANDOM.integers(-60, 60, (6, 3, 2, 6 // groups), np.int8)
    terms = {"stride": (2, 1), "dilation": (1, 2), "groups": groups, "x_zero_point": 9, "w_zero_point": np.arange(6)}
    conv = lowp.prepare_conv2d(w, padding=((1, 2), (0, 1)), **terms)
    assert lowp.diagnose(conv(x), conv, x).exact
    observed = lowp.conv2d(np.pad(x, [(0, 0), (1, 2), (0, 1), (0, 0)]), w, **terms)
    assert faults(lowp.diagnose(observed, conv, x)) == {"zero_padding"}


@pytest.mark.parametrize(
    "stage",
    [
        lowp.IntegerScale(3, 12, offset=500, rounding="nearest"),
        lowp.FixedPoint(12345, -3, dtype=np.int32, zero_point=7),
        lowp.Dequantize(0.1, row_scale=np.arange(200)),
    ],
    ids=["integer", "fixed", "dequantize"],
)
def test_a_layers_own_result_fits_and_a_stray_one_fits_nothing(stage):
    layer = lowp.prepare(B, a_zero_point=np.arange(200), b_zero_point=3, output=stage)
    y = layer(A)
    report = lowp.diagnose(y, layer, A)
    assert (report.exact, faults(report)) == (True, {""})
    y[3, 4] = 77 if y[3, 4] < 50 else 0
    report = lowp.diagnose(y, layer, A)
    assert (report.exact, report.causes) == (False, [])
    assert "(1 wrong)" in str(report)


def test_the_suggested_inputs_do_tell_the_causes_apart():
    layer, x = lowp.prepare(ONES, output=lowp.FixedPoint.from_scale(SCALES)), np.zeros(1, np.int8)
    text = str(lowp.diagnose([0, 0], layer, x))
    assert "Several causes fit: any rounding" in text
    answers = {}
    for total, channel, codes in re.findall(r"bias of (-?\d+) in channel (\d), gives: (.*)", text):
        for rounding, code in map(str.split, codes.split(", ")):
            assert on_device(rounding, np.full((1, 2), int(total)), SCALES)[0, int(channel)] == int(code)
            answers.setdefault(rounding, []).append(code)
    assert len(set(map(tuple, answers.values()))) == 8


def test_channels_that_round_differently_are_named():
    layer = lowp.prepare(np.ones((1, 5), np.int8), output=lowp.FixedPoint.from_scale(0.25))
    observed = np.hstack([layer(STEPS)[:, :3], on_device("even", STEPS.repeat(2, 1).astype(np.int32), 0.25)])
    assert re.search("double fits channels 0-2\n  even fits channels 3-4", str(lowp.diagnose(observed, layer, STEPS)))


@pytest.mark.parametrize(
    ("stage", "scale"),
    [(lowp.IntegerScale(3, 12), 0.0008), *((lowp.FixedPoint.from_scale(s), s) for s in (1e-12, 1e12))],
)
def test_a_scale_that_the_stage_holds_only_roughly_is_taken(stage, scale):
    layer = lowp.prepare(ONES, output=stage)
    assert lowp.diagnose(layer(STEPS), layer, STEPS, scale=scale).exact


def test_bits_read_with_the_wrong_signedness_are_pointed_out():
    layer = lowp.prepare(ONES, output=lowp.FloatScale(0.25))
    assert "observed.astype(np.int8)" in str(lowp.diagnose(layer(STEPS).view(np.uint8), layer, STEPS))
    assert "raw bits" not in str(lowp.diagnose(layer(STEPS) + 9, layer, STEPS))


def test_bad_arguments():
    layer, y = lowp.prepare(B, output=lowp.FloatScale(1)), RAW
    for error, message, call in [
        (TypeError, "layer must", lambda: lowp.diagnose(y, B, A)),
        (TypeError, "observed must hold", lambda: lowp.diagnose(y.astype(str), layer, A)),
        (ValueError, r"\(200, 12\), not \(12, 200\)", lambda: lowp.diagnose(y.T, layer, A)),
        (ValueError, "from 1 to", lambda: lowp.diagnose(y[:0], layer, A[:0])),
        (ValueError, "scale must be a scalar", lambda: lowp.diagnose(y, layer, A, scale=[1, 2])),
        (TypeError, "x must be int8", lambda: lowp.diagnose(y, layer, A.astype(int))),
        (ValueError, "about 1 in channel 11, not 2", lambda: lowp.diagnose(y, layer, A, scale=[1] * 11 + [2])),
        (ValueError, "scale needs", lambda: lowp.diagnose(y, lowp.prepare(B), A, scale=1)),
    ]:
        with pytest.raises(error, match=message):
            call()


def causes_on(peer, shape):
    case = Workload.random(ProductShape.parse(shape))
    device = PEERS[peer].build(case, 1)
    device.run()
    terms = {"bias": case.bias, "output": lowp.FixedPoint.from_scale(case.scale, zero_point=case.zero_point)}
    if case.is_conv:
        layer = lowp.prepare_conv2d(case.b, padding="same", x_zero_point=case.a_zero_point, **terms)
    else:
        layer = lowp.prepare(case.b, a_zero_point=case.a_zero_point, **terms)
    return lowp.diagnose(device.read(), layer, case.a, scale=case.scale).causes


@pytest.mark.parametrize("shape", ["300x64x48", "16:8:32:3:1"])
def test_onnxruntime_rounds_to_even(shape):
    pytest.importorskip("onnxruntime")
    causes = causes_on("ort-u8u8", shape)
    assert "even" in causes
    assert "double" not in causes


@on_x86
def test_torch_held_to_avx2_saturates():
    pytest.importorskip("torch")
    program = """from test_diagnose import causes_on
for shape in ("64x64x48", "8:8:32:3:1"):
    print("even+saturating_pairs" in causes_on("fbgemm", shape))"""
    assert run_python(program, environment={"FBGEMM_ENABLE_INSTRUCTIONS": "AVX2"}).split() == ["True"] * 2


@on_x86
@pytest.mark.parametrize(
    ("operator", "kernels", "rounding"),
    [
        ("CONV_2D", "reference", "double"),
        ("CONV_2D", "optimized", "double_up"),
        ("CONV_2D", "default", "even"),
        ("FULLY_CONNECTED", "reference", "away"),
    ],
)
def test_each_of_litert_s_kernel_sets(operator, kernels, rounding):
    import test_litert as litert

    for trial, (scales, bias) in enumerate(litert.trials(16, per_channel=True)):
        real = np.float64(scales[0]) * scales[1].astype(float) / np.float64(scales[2])
        layer = lowp.prepare(np.ones((1, 16), np.int8), bias=bias, output=lowp.FixedPoint.from_scale(real))
        observed = litert.on_litert(operator, "int8", kernels, scales, bias, 0)
        causes = lowp.diagnose(observed, layer, np.int8(litert.STEPS[:, None]), scale=real).causes
        assert rounding in causes if trial else causes == [rounding]


def test_an_overflow_names_its_place_and_sum():
    a, b, bias = np.zeros((2, 3, 4), np.int8), np.ones((4, 5), np.int8), [0, 0, 0, 2**31 - 1, 0]
    a[1, 2] = 2
    layer, conv = lowp.prepare(b, bias=bias), lowp.prepare_conv2d(b.T[:, None, None], bias=bias)
    for place, excess, call in [
        ("1, 2, 3", 8, lambda: lowp.matmul(a, b, bias=bias)),
        ("1, 2, 3", 8, lambda: lowp.matmul(a, np.stack([b, b]), bias=bias)),
        ("1, 2", 8, lambda: lowp.matmul(a, b[:, 0], bias=[2**31 - 1])),
        ("3", 8, lambda: layer(a[1, 2])),
        ("1, 2, 3", 8, lambda: layer(a)),
        ("0, 1, 3", 4, lambda: layer(a, a_zero_point=[0, -1, 0])),
        ("0, 1, 2, 3", 8, lambda: conv(a[None])),
        ("1, 2, 3", 8, lambda: lowp.requantize(np.int32(a @ b), lowp.Accumulator(), bias=bias)),
    ]:
        for _ in range(2):  # a repeated call takes a shorter way
            with pytest.raises(OverflowError, match=rf"int32.*at \[{place}\] is {2**31 - 1 + excess}\b"):
                call()


def test_an_overflow_of_row_sums_names_its_row():
    with pytest.raises(OverflowError, match=r"uint32.*at \[1\] is -3"):
        lowp.row_sums(np.int8([[1, 2], [-1, -2]]), dtype=np.uint32)


def test_finding_an_overflow_takes_little_memory():
    a, b = np.broadcast_to(np.int8(127), (1, 2**22)), np.broadcast_to(np.int8(127), (2**22, 1))
    tracemalloc.start()
    with pytest.raises(OverflowError, match=str(127**2 * 2**22)):
        lowp.matmul(a, b)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24
