"""What test_cpus.py runs on each emulated CPU, with that CPU's best kernel.

Compiling is what costs time under emulation, so the problems are many and small, and mostly share a few stages.
"""

import itertools
import pickle

import block_problems
import numpy as np
import oracle
import problems
import pytest
from draws import EIGHT_BIT, STAGE_FORMS, Draw, form_name

import lowp
from lowp._cpu import host

PAIRINGS = list(itertools.product(EIGHT_BIT, repeat=2))
FORMS = [(lowp.FixedPoint, "double", np.int8), (lowp.Accumulator, None, np.int32), (lowp.Dequantize, None, np.float32)]


@pytest.mark.parametrize("kind", problems.KINDS)
def test_random_problems(kind):
    for seed in range(60):
        kind(Draw(seed, FORMS))


@pytest.mark.parametrize("form", STAGE_FORMS, ids=form_name)
def test_every_stage_in_full_tiles_and_edges(form):
    for seed in range(12):
        problems.product(Draw(seed, [form]), (13, 21, 37), prepared=True)


@pytest.mark.parametrize("rounding", ["double", "double_up"])
def test_fixed_point_at_every_shift_and_the_ends_of_int32(rounding):
    shifts = np.arange(-30, 32)
    near_ties = [sign * 2**bit + step for sign in (-1, 1) for bit in range(31) for step in (-1, 0, 1)]
    acc = np.array([-(2**31), 2**31 - 1, *near_ties])[:, None].repeat(len(shifts), axis=1)
    for multiplier, dtype in itertools.product((0, 1, 2**30, 2**31 - 1), (np.int8, np.int32)):
        stage = lowp.FixedPoint(multiplier, shifts, zero_point=-3, dtype=dtype, rounding=rounding)
        oracle.assert_same(lowp.requantize(acc.astype(np.int32), stage), oracle.staged(acc, stage))


@pytest.mark.parametrize(("a_dtype", "b_dtype"), PAIRINGS)
def test_every_tile_height_and_tail(a_dtype, b_dtype):
    draw = Draw(0)
    for k, n in [(1, 1), (7, 8), (8, 9), (16, 16), (17, 15), (24, 33), (65, 40)]:
        b = draw.eight_bit((k, n), b_dtype)
        terms = {"a_zero_point": draw.choice((0, 3)), "b_zero_point": draw.choice((0, 128))}
        layer = lowp.prepare(b, **terms)
        for m in range(1, 14):
            a = draw.eight_bit((m, k), a_dtype)
            expected = oracle.matmul(a, b, **terms)
            oracle.assert_same(layer(a), expected)
            oracle.assert_same(lowp.matmul(a, b, **terms), expected)
            oracle.assert_same(lowp.matmul(a, np.asfortranarray(b), **terms), expected)


@pytest.mark.parametrize(("a_dtype", "b_dtype"), PAIRINGS)
@pytest.mark.parametrize("m", [1, 7])
def test_extreme_codes(a_dtype, b_dtype, m):
    """Two products of -128 overflow 16 bits."""
    for x, y in itertools.product(*((np.iinfo(dtype).min, np.iinfo(dtype).max) for dtype in (a_dtype, b_dtype))):
        a, b, expected = np.full((m, 64), x, a_dtype), np.full((64, 20), y, b_dtype), np.full((m, 20), 64 * x * y)
        oracle.assert_same(lowp.matmul(a, b), expected.astype(np.int32))
        oracle.assert_same(lowp.prepare(b)(a), expected.astype(np.int32))


@pytest.mark.parametrize("m", [1, 7])
def test_sums_past_32_bits(m):
    a, b = np.full((m, 140_001), -128, np.int8), np.full((140_001, 17), -128, np.int8)
    expected = np.full((m, 17), 140_001 * 128 * 128)
    oracle.assert_same(lowp.matmul(a, b, output=lowp.Accumulator(np.int64)), expected)
    with pytest.raises(OverflowError):
        lowp.matmul(a, b)


def test_depth_of_several_slices():
    for seed in range(6):
        problems.product(Draw(seed, FORMS), (7, 8200 + seed, 19))


def test_packed_weights_unpack_for_pickling():
    draw = Draw(0)
    a, b = draw.eight_bit((7, 21)), draw.eight_bit((21, 37))
    oracle.assert_same(pickle.loads(pickle.dumps(lowp.prepare(b)))(a), oracle.matmul(a, b))


@pytest.mark.parametrize("form", ["Q4_0", "Q8_0", "Q5_K", "Q6_K", "IQ4_NL"])
def test_block_weights(form):
    for m in (1, 37 if form == "Q4_0" else 2):
        block_problems.block_dense(Draw(m), form, (m, 300, 21), np.float32)


@pytest.mark.parametrize("bits", [4, 5, 8])
def test_extreme_block_codes(bits):
    block_problems.extreme_codes(bits)


def test_two_threads(monkeypatch):
    monkeypatch.setattr(host, "usable_cores", lambda: 2)
    lowp.set_num_threads(2)
    draw = Draw(0)
    a, b = draw.eight_bit((100, 200)), draw.eight_bit((200, 150))
    assert lowp.explain(a, b).threads == 2
    expected = oracle.matmul(a, b, a_zero_point=5)
    for _ in range(20):
        oracle.assert_same(lowp.matmul(a, b, a_zero_point=5), expected)


@pytest.mark.parametrize("kernel", lowp.kernels())
def test_every_listed_kernel_runs(kernel):
    draw = Draw(0)
    a, b, stage = draw.eight_bit((13, 21)), draw.eight_bit((21, 37)), lowp.FixedPoint(2**30 + 1, 9)
    oracle.assert_same(lowp.matmul(a, b, output=stage, kernel=kernel), oracle.matmul(a, b, output=stage))
