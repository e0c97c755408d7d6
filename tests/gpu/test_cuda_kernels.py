"""Every CUDA tile and route, at sizes that would choose others; and that the model notices a kernel's faults."""

import itertools
import re

import numpy as np
import pytest
from gpu.cuda_variants import tile_name
from gpu.oracles import assert_same, assert_within_bound, exact_codes, exact_sums, generators, random_array
from hypothesis import given, settings

import lowp
from lowp import Accumulator, FixedPoint, Spec, gpu
from lowp.gpu import _matmul, _tiles
from lowp.gpu._cuda import frame, schedule
from lowp.gpu._cuda.tensor_tiles import FEW_ROWS_TILE, HOPPER_TILES, LARGE_TILES, SMALL_TILES, TENSOR_TILES
from lowp.gpu._cuda.tensor_tiles import choose_tensor_tile as choose


@pytest.fixture
def use_tile(cuda_device, monkeypatch):
    def use(tile):
        if tile.name == "wgmma" and not cuda_device.chip.hopper:
            pytest.skip("needs sm_90")
        monkeypatch.setattr(
            schedule, "choose_tile" if tile in _tiles.TILES else "choose_tensor_tile", lambda *_, **__: tile
        )

    monkeypatch.setattr(_matmul, "_programs", {})
    return use


@pytest.mark.parametrize(
    ("m", "n", "hopper", "tile"),
    [
        (4096, 4096, True, HOPPER_TILES[0]),
        (1024, 1024, True, HOPPER_TILES[1]),
        (4096, 4096, False, LARGE_TILES[0]),
        (1024, 1024, False, LARGE_TILES[1]),
        (128, 1536, True, SMALL_TILES[0]),
        (17, 9, True, SMALL_TILES[1]),
        (16, 4096, True, FEW_ROWS_TILE),
    ],
)
def test_an_h100_gets_the_tiles_that_were_measured_on_it(m, n, hopper, tile):
    assert choose(132, 1, m, n, hopper=hopper) == tile


@pytest.mark.parametrize("tile", [*_tiles.TILES, *TENSOR_TILES], ids=tile_name)
def test_floats(use_tile, tile):
    use_tile(tile)
    random, m, n = np.random.default_rng(0), tile.rows + 3, tile.columns + 8
    dtype, k = (np.float16, 64 * tile.stages + 72) if tile in TENSOR_TILES else (np.float32, 4 * tile.threads_down + 36)
    a, b = random_array(random, (m, k), dtype), random_array(random, (k, n), dtype)
    assert_within_bound(gpu.prepare(b)(a), a, b)
    a, b, c = (random_array(random, shape, dtype) for shape in [(2, m, 5), (2, 5, n + 1), (2, m, n + 1)])
    assert_within_bound(gpu.matmul(a, b, alpha=0.5, beta=-2, c=c), a, b, 0.5, -2, c)


@pytest.mark.parametrize("tile", TENSOR_TILES, ids=tile_name)
def test_8_bits(use_tile, tile):
    use_tile(tile)
    random, m, n = np.random.default_rng(0), tile.rows + 3, tile.columns + 8
    stages = FixedPoint.from_scale(random.uniform(1e-4, 5e-4, n), zero_point=-9), Accumulator()
    for count, (a_dtype, stage, has_zero_points) in enumerate(itertools.product([np.int8, np.uint8], stages, [1, 0])):
        k = 128 * tile.stages + 144 if count == 0 else 48
        a, b = random_array(random, (m, k), a_dtype), random_array(random, (k, n), np.int8)
        options = {"a_zero_point": 9, "b_zero_point": np.arange(n) % 9 * has_zero_points, "bias": np.arange(n)}
        assert_same(gpu.prepare(b, **options, output=stage)(a), lowp.matmul(a, b, **options, output=stage), stage.dtype)


@pytest.mark.parametrize("tile", [HOPPER_TILES[1], SMALL_TILES[0], _tiles.SMALL], ids=tile_name)
def test_a_batch_that_broadcasts_and_is_past_a_grid(use_tile, tile, monkeypatch):
    use_tile(tile)
    monkeypatch.setattr(schedule, "MOST_BLOCKS", 2)
    monkeypatch.setattr(schedule, "SLAB_DEPTH", 128)
    random, shapes = np.random.default_rng(0), [(3, 1, 5, 150), (1, 2, 150, 9), (3, 2, 5, 1)]
    a, b, c = (random_array(random, shape, np.float16 if tile in TENSOR_TILES else np.float32) for shape in shapes)
    assert_within_bound(gpu.matmul(a, b, beta=1, c=c), a, b, beta=1, c=c)
    if tile in TENSOR_TILES:
        a, b, c = (random_array(random, shape, np.uint8) for shape in shapes)
        assert_same(gpu.matmul(a, b), exact_sums(a, b), np.int32)
        assert_same(gpu.matmul(a, b, a_zero_point=c), exact_sums(a, b, c), np.int32)


@pytest.mark.parametrize("most_blocks", [65535, 1])
def test_rows_past_one_group_of_tiles(use_tile, most_blocks, monkeypatch):
    use_tile(FEW_ROWS_TILE)
    monkeypatch.setattr(frame, "MOST_BLOCKS", most_blocks)
    random = np.random.default_rng(0)
    a, b = random_array(random, (16 * 17 + 1, 16), np.int8), random_array(random, (16, 40), np.int8)
    assert_same(gpu.matmul(a, b), exact_sums(a, b), np.int32)


@pytest.mark.usefixtures("cuda_device")
@settings(max_examples=15)
@given(generators)
def test_the_fused_stage_on_ties_and_extremes(random):
    n, dtype = 504, random.choice([np.int8, np.uint8])
    bias = random.choice([-1, 1], n) * (random.integers(0, 2**31 - 2**20, n) >> random.integers(0, 32, n))
    multiplier = random.choice([0, 1, 2**29, 2**30, 2**31 - 1, random.integers(2**30, 2**31)], n)
    shift = np.clip(np.log2(abs(bias) + 1).astype(int) - random.integers(-1, 8, n), 0, 31)
    stage = FixedPoint(multiplier, shift, zero_point=random.integers(-20, 140), dtype=dtype, clamp=(-100, 200))
    a, b = random.integers(-2, 3, (3, 16), np.int8), random.integers(-2, 3, (16, n), np.int8)
    layer = gpu.prepare(b, bias=bias, output=stage)
    assert_same(layer(a), exact_codes(exact_sums(a, b, bias=bias), stage), dtype)
    assert [program.plan.dispatches for program in layer._programs.values()] == [1]


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_a_layers_repeated_call_is_one_launch(fake_driver, use_tile, dtype):
    use_tile(HOPPER_TILES[1] if fake_driver.capabilities[0] == 90 else LARGE_TILES[1])
    options = {"a_zero_point": 3, "bias": np.arange(8), "output": FixedPoint(2**30, 1)} if dtype == "int8" else {}
    layer, a = gpu.prepare(np.ones((16, 8), dtype), **options), gpu.array(np.ones((20, 16), dtype))
    layer(a)
    fake_driver.calls.clear()
    layer(a)
    assert list(fake_driver.calls) == ["cuCtxPushCurrent", "cuLaunchKernel", "cuCtxPopCurrent"]


def test_what_is_past_the_limits_is_refused(cuda_device):
    with pytest.raises(ValueError, match=r"b \(1, 268435457\) is past CUDA's limits of .* 268435456 columns"):
        gpu.explain(Spec((1, 1), np.int8), Spec((1, 2**28 + 1), np.int8), output=FixedPoint(1, 1))
    with pytest.raises(ValueError, match=r"^the result of shape .* past the device's memory"):
        gpu.explain(Spec((2**20, 1), np.int8), Spec((1, 2**20), np.int8))


MMA, WGMMA = SMALL_TILES[0], HOPPER_TILES[0]
WRONG = "Mismatched elements"
FAULTS = {
    "no barrier": (MMA, r"bar.sync 0;", "", WRONG),
    "a wait too few": (MMA, r"wait_group 2;", "wait_group 3;", WRONG),
    "no swizzle": (MMA, r"xor.b32", "or.b32", WRONG),
    "rows not clamped": (MMA, r"min.u32", "max.u32", "out of bounds"),
    "stores not guarded": (MMA, r"@%p\d+ st.global", "st.global", "out of bounds"),
    "a misaligned store": (MMA, r"(st.global\S+ \[%d\d+)\+0", r"\1+4", "misaligned"),
    "the wrong signedness": (MMA, r"s32.s8.s8", "s32.u8.s8", WRONG),
    "operands in use": (WGMMA, r"wgmma.wait_group.sync.aligned 1;", "", "overwritten"),
    "no barrier before a copy": (WGMMA, r"(aligned 1;)\nbar.sync 0;", r"\1", "overwritten|never"),
    "sums not waited for": (WGMMA, r"wgmma.wait_group.sync.aligned 0;", "", "read before it is written"),
    "a phase that never turns": (WGMMA, r"xor.b32", "and.b32", "never waited for"),
    "bytes miscounted": (WGMMA, r", 49152;(?=\n.*bulk)", ", 49000;", "never ends"),
    "no proxy fence": (WGMMA, r"fence.proxy.async ;", "", "needs fence.proxy.async"),
    "no wgmma fence": (WGMMA, r"wgmma.fence.sync.aligned ;", "", "needs wgmma.fence"),
    "a slice overwritten": (_tiles.SMALL, r"bar.sync 0;(?=\nsetp)", "", WRONG),
    "depth not guarded": (_tiles.SMALL, r"@%p\d+ ld.global", "ld.global", "out of bounds"),
}


@pytest.mark.parametrize(("tile", "pattern", "replacement", "symptom"), FAULTS.values(), ids=FAULTS)
def test_the_model_catches_a_planted_fault(
    cuda_device, fake_driver, use_tile, monkeypatch, tile, pattern, replacement, symptom
):
    def plant(text):
        changed, count = re.subn(pattern, replacement, text)
        assert count
        return changed

    use_tile(tile)
    random, dtype = np.random.default_rng(list(pattern.encode())), np.int8 if tile in TENSOR_TILES else np.float32
    a, b = (random.integers(-9, 9, shape).astype(dtype) for shape in [(tile.rows + 3, 1200), (1200, 32)])
    monkeypatch.setattr(cuda_device, "_functions", {})
    monkeypatch.setattr(fake_driver, "edit", plant)
    layer = gpu.prepare(b)
    try:
        with pytest.raises((AssertionError, RuntimeError)) as caught:
            np.testing.assert_array_equal(layer(a), a.astype(int) @ b)
        assert re.search(symptom, str(fake_driver.faults[0] if fake_driver.faults else caught.value))
        assert not fake_driver.faults or "start the process again" in str(caught.value)
    finally:
        fake_driver.recover()
