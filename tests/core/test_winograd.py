"""Winograd's convolution: exact up to its bound, chosen only where it wins, and of bounded memory."""

import numpy as np
import oracle
import problems
import pytest
from draws import STAGE_FORMS, Draw, form_name

import lowp
from lowp._cpu import kernels
from lowp._cpu.convolutions import choice
from lowp._cpu.ops import blocks
from lowp._cpu.ops.winograd import lower as winograd


@pytest.fixture
def slices(monkeypatch):
    """Makes Winograd the choice wherever it is exact, and lists the slices of each convolution that it takes."""
    taken, lower = [], winograd.lower
    monkeypatch.setattr(winograd.WinogradForm, "cycles", lambda *_: 1)
    monkeypatch.setattr(winograd, "lower", lambda form, *rest: taken.append(form.slices) or lower(form, *rest))
    monkeypatch.setattr(choice, "as_direct", lambda *_: None)
    monkeypatch.setattr(choice, "gathering_cycles", lambda *_: 2**60)
    return taken


def test_any_arguments(kernel, slices):
    for seed in range(60):
        problems.winograd(Draw(seed))
    assert len(slices) >= 30


@pytest.mark.parametrize("form", STAGE_FORMS, ids=form_name)
def test_every_stage(slices, form):
    for seed in range(6):
        problems.winograd(Draw(seed, [form]), outputs=64)
    assert slices


def test_across_blocks_and_threads(kernel, machine, monkeypatch):
    machine(3, 64 << 10)
    monkeypatch.setattr(blocks, "CYCLES_PER_THREAD", 1)
    monkeypatch.setattr(winograd.WinogradForm, "cycles", lambda *_: 1)
    for seed, (size, outputs) in enumerate([(33, 70), (9, 192), (14, 130)]):
        x, w = Draw(seed).eight_bit((2, size, size + 1, 37)), Draw(seed).eight_bit((outputs, 3, 3, 37))
        oracle.assert_same(lowp.prepare_conv2d(w, padding=1)(x), oracle.conv2d(x, w, padding=1))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("total", "expected"), [(131586, 1), (131587, 2)])
def test_at_the_bound_from_both_sides(kernel, slices, sign, total, expected):
    """255 * 131,586 is 2**25 - 2, and one more weight passes the bound on either side."""
    flat = np.zeros(9 * 128, np.int64)
    flat[: total // 127], flat[total // 127] = 127, total % 127
    w = (sign * np.random.default_rng(0).permutation(flat)).astype(np.int8).reshape(1, 3, 3, 128)
    x = np.full((1, 7, 7, 128), 255, np.uint8)
    assert (lowp.prepare_conv2d(w)(x) == sign * 255 * total).all()
    assert slices == [expected]


@pytest.mark.parametrize(("zero_point", "taken"), [(327, True), (328, False), (-327, True), (-328, False)])
def test_padding_at_the_most_that_int16_holds_once_transformed(kernel, slices, zero_point, taken):
    x, w = Draw(0).operand((1, 3, 2, 40), np.uint8).copy(), Draw(1).eight_bit((5, 3, 3, 40), np.int8)
    options = {"padding": 6, "x_zero_point": zero_point}
    oracle.assert_same(lowp.prepare_conv2d(w, **options)(x), oracle.conv2d(x, w, **options))
    assert bool(slices) == taken


@pytest.mark.parametrize(("zero_point", "taken"), [(-100, True), (-101, False)])
def test_weights_at_the_most_that_int16_holds_once_transformed(kernel, slices, zero_point, taken):
    x, w = Draw(0).eight_bit((1, 6, 6, 32)), np.full((3, 3, 3, 32), 127, np.int8)
    oracle.assert_same(lowp.prepare_conv2d(w, w_zero_point=zero_point)(x), oracle.conv2d(x, w, w_zero_point=zero_point))
    assert bool(slices) == taken


def test_inputs_that_grow_the_most(kernel, slices):
    signs = np.array([[1, 0, -1, 0, 1, 0], [0, -1, -1, 1, 1, 0], [0, 1, -1, -1, 1, 0], [0, 1, 0, -1, 0, 1]])
    patterns = np.einsum("ai,bj->abij", signs, signs).reshape(-1, 6, 6, 1)
    x = np.concatenate([patterns > 0, patterns < 0]).repeat(32, axis=3) * np.uint8(255)
    w = Draw(0).operand((4, 3, 3, 32), np.int8)
    oracle.assert_same(lowp.prepare_conv2d(w)(x), oracle.conv2d(x, w))
    assert slices


@pytest.mark.skipif(lowp.kernels()[0].startswith(("amx", "neon_")), reason="it gains nothing on these")
def test_it_is_packed_only_where_it_wins_and_then_takes_the_stated_memory():
    w = np.ones((128, 3, 3, 128), np.int8)
    conv = lowp.prepare_conv2d(w, padding=1, kernel=kernels.best().name)
    conv(np.ones((1, 1, 1, 128), np.int8))
    without = conv.nbytes
    assert without < 3.1 * w.nbytes  # the filters, and at most a form in int16
    conv(np.ones((1, 40, 40, 128), np.int8))
    assert 8 * w.nbytes <= conv.nbytes - without < 8.5 * w.nbytes


@pytest.mark.parametrize(
    ("channels", "lead", "is_chosen"), [(256, 1.2, True), (512, 1.2, False), (512, 1.8, True), (256, 0.9, False)]
)
def test_bulky_weights_need_a_clear_lead(monkeypatch, slices, channels, lead, is_chosen):
    others = 10**9  # beside this, reading the weights costs nothing
    monkeypatch.setattr(choice, "gathering_cycles", lambda *_: others)
    monkeypatch.setattr(winograd.WinogradForm, "cycles", lambda *_: round(others / lead))
    x, w = np.ones((1, 4, 4, channels), np.int8), np.ones((channels, 3, 3, channels), np.int8)
    assert (lowp.prepare_conv2d(w)(x) == 9 * channels).all()
    assert bool(slices) == is_chosen


def test_transformed_weights_past_the_limit_are_never_made():
    words = kernels.best().microkernels[kernels.WORDS]
    assert winograd.WinogradForm(words, 512, 512).is_possible
    assert not winograd.WinogradForm(words, 1024, 512).is_possible
