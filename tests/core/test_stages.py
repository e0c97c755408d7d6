"""The arithmetic of each output stage: fused into a product, on its own, and as its `reference`."""

import dataclasses
import pickle

import numpy as np
import oracle
import pytest
from draws import STAGE_FORMS, Draw, form_name

import lowp
from lowp import Accumulator, Dequantize, FixedPoint, FloatScale, IntegerScale
from lowp._cpu import kernels

LEAST, MOST = -(2**31), 2**31 - 1
# Small sums make ties, and the neighbours of each power of two find whatever wraps or saturates early.
TELLING_SUMS = np.unique(
    np.clip([*range(-40, 41), *(s * 2**p + d for s in (-1, 1) for p in range(32) for d in (-1, 0, 1))], LEAST, MOST)
)


def fused(sums, stage):
    """`stage` on these sums, given as the bias of a product tall enough for both full tiles and an edge."""
    rows = max(kernels.choose(None).microkernels[kernels.BYTES].tile_rows, 4) + 1
    y = lowp.matmul(np.zeros((rows, 0), np.uint8), np.zeros((0, len(sums)), np.int8), bias=sums, output=stage)
    oracle.assert_same(y, np.tile(y[0], (rows, 1)))
    return y[0]


def extreme_stages(form):
    stage, rounding, dtype = form
    if stage is Accumulator:
        return [stage(dtype)]
    scales = (0, 1e-45, 2**-31, 1 / 3, 0.5, 1, 2.5, 65537, 3e38)
    if stage is Dequantize:
        return [stage(scale, row_scale=other, float_bias=-other) for scale in scales for other in (0, 0.1, 3e38)]
    common, multipliers = {"rounding": rounding, "dtype": dtype}, (0, 1, 2**30, 1518500250, MOST)
    if stage is IntegerScale:
        shifts, offsets = (0, 1, 30, 31), (LEAST, 0, MOST)
        return [stage(m, shift, offset=offset, **common) for m in multipliers for shift in shifts for offset in offsets]
    zero_points = {np.iinfo(dtype).min, 3, np.iinfo(dtype).max, -(2**15), -32512, 128, 32512, 2**15 - 1}
    parameters = [(scale,) for scale in scales]
    if stage is FixedPoint:
        shifts = (-14 if rounding == "q15" else -30, -1, 0, 1, 2, 24, 31)
        parameters = [(multiplier, shift) for multiplier in multipliers for shift in shifts]
    return [stage(*given, zero_point=zero_point, **common) for given in parameters for zero_point in zero_points]


def sums_for(form):
    return TELLING_SUMS[TELLING_SUMS >= 0] if form[2] == np.uint32 else TELLING_SUMS


def random_stages(form):
    """Stages with per-column parameters and clamps, and sums that suit them."""
    for seed in range(12):
        draw = Draw(seed, [form])
        bound = 2 ** draw.choice((6, 10, 18, 31))
        sums = draw.integers(0 if form[2] == np.uint32 else -bound, bound - 1, (70,))
        yield sums, draw.stage(sums)


@pytest.mark.parametrize("form", STAGE_FORMS, ids=form_name)
def test_each_form_equals_the_oracle(kernel, form):
    for sums, stage in [*random_stages(form), *((sums_for(form), stage) for stage in extreme_stages(form))]:
        expected = oracle.staged(sums, stage)
        oracle.assert_same(fused(sums, stage), expected)
        oracle.assert_same(lowp.requantize(sums, stage), expected)


@pytest.mark.parametrize("form", STAGE_FORMS, ids=form_name)
def test_each_reference_equals_the_oracle(form):
    for sums, stage in [*random_stages(form), *((sums_for(form), stage) for stage in extreme_stages(form))]:
        oracle.assert_same(stage.reference(sums), oracle.staged(sums, stage))


@pytest.mark.parametrize(
    ("stage", "sums", "expected"),
    [
        (FixedPoint(2**30, 2), [-20, -12, -4, 3, 4, 12], [-3, -2, -1, 1, 1, 2]),
        (FixedPoint(2**30, 2, rounding="double_up"), [-20, -12, -4, 3, 4, 12], [-2, -1, 0, 1, 1, 2]),
        (FixedPoint(2**30, 2, rounding="single"), [-20, -12, -4, 3, 4, 12], [-2, -1, 0, 0, 1, 2]),
        (FixedPoint(2**30, -2, dtype=np.int32), [2**29, -(2**30), 7], [2**30, -(2**30), 14]),
        (FixedPoint(2**30, -2, dtype=np.int32, rounding="single"), [2**29 + 1, -(2**30) - 1], [2**30 + 2, LEAST]),
        (IntegerScale(3, 1, offset=-2, dtype=np.int8), [-1, 1, 3, 5], [-5, -2, 1, 4]),
        (IntegerScale(3, 1, offset=-2, dtype=np.int8, rounding="nearest"), [-1, 1, 3, 5], [-5, -2, 2, 5]),
        (FloatScale(0.5, zero_point=1), [-7, -5, 5, 7], [-3, -1, 3, 5]),
        (FloatScale(0.5, zero_point=1, rounding="away"), [-7, -5, 5, 7], [-3, -2, 4, 5]),
        (FloatScale(2**-25), [2**24 + 1], [0]),  # float32 drops the 1, which leaves a tie
        (FloatScale(2**-25, rounding="away"), [2**24 - 1, 2**24], [0, 1]),
        (FloatScale(np.nextafter(0.5, 0), rounding="away"), [-1, 1], [0, 0]),  # adding a half would round up
        (FloatScale(1, zero_point=20, clamp=(20, None)), [-3, 3, 999], [20, 23, 127]),
        (FloatScale(1, clamp=(6, 6)), [-99, 99], [6, 6]),
        (FloatScale(1, dtype=np.uint8, clamp=(300, 400)), [0], [255]),
        (Dequantize(1 + 2**-12, float_bias=-4098), [4097], [0]),  # a fused multiply-add would leave 2**-12
        (Dequantize(0.5, clamp=(None, 1.25)), [-5, 2, 3], [-2.5, 1, 1.25]),
    ],
)
def test_worked_examples(kernel, stage, sums, expected):
    assert fused(sums, stage).tolist() == expected
    assert oracle.staged(np.array(sums, np.int64), stage).tolist() == expected


@pytest.mark.parametrize("stage", [FloatScale(2**-55), FloatScale(2**-55, rounding="away"), Dequantize(1)], ids=repr)
def test_float_stages_take_any_int64(kernel, stage):
    # The last would round down if it passed through float64 on its way to float32.
    sums = np.array([-(2**63), 2**63 - 1, 5 * 2**54, -(2**40), 2**60 + 2**36 + 1])
    oracle.assert_same(lowp.requantize(sums, stage), oracle.staged(sums, stage))


@pytest.mark.parametrize(
    ("scale", "multiplier", "right_shift"),
    [
        (0, 0, 0),
        (1, 2**30, -1),
        (0.375, 3 * 2**29, 1),
        (1 - 2**-40, 2**30, -1),
        (0.5 + 2**-32, 2**30 + 1, 0),
        (2**-32, 2**30, 31),
        (2**-33, 0, 0),
        (1e30, MOST, -30),
    ],
)
def test_from_scale(scale, multiplier, right_shift):
    assert FixedPoint.from_scale(scale, zero_point=4) == FixedPoint(multiplier, right_shift, zero_point=4)
    assert FixedPoint.from_scale([scale, 0.25]) == FixedPoint([multiplier, 2**30], [right_shift, 1])


def test_stages_are_immutable_values():
    scales = np.float32([1, 2])
    stage = FloatScale(scales, clamp=[0, None])
    scales[0] = 5
    twin = pickle.loads(pickle.dumps(stage))
    assert stage == twin == FloatScale([1, 2], clamp=(0, None))
    assert len({stage, twin, FloatScale([1, 2]), FloatScale([1, 3]), Dequantize([1, 2])}) == 4
    with pytest.raises(dataclasses.FrozenInstanceError):
        stage.zero_point = 1
    with pytest.raises(ValueError, match="read-only"):
        twin.scale[0] = 3
