"""Each of wgpu's tiles, as a real GPU would get it, at sizes that would choose another."""

import numpy as np
import pytest
from gpu.cuda_variants import tile_name
from gpu.oracles import assert_same, assert_within_bound, exact_codes, exact_sums, random_array

from lowp import FixedPoint, gpu
from lowp.gpu import _matmul, _tiles
from lowp.gpu._wgpu import program

EIGHT_BIT_TILES = [tile for tile in _tiles.TILES if tile != _tiles.LARGE]


@pytest.fixture
def tile(request, wgpu_device, monkeypatch):
    tile, capacity = request.param, wgpu_device.capacity
    if tile.threads > capacity.threads or tile.shared_bytes > capacity.shared_bytes:
        pytest.skip("the tile does not fit this device")
    monkeypatch.setattr(program.WgpuProgram, "_choose_tile", lambda _: tile)
    monkeypatch.setattr(_matmul, "_programs", {})
    return tile


@pytest.mark.parametrize("tile", _tiles.TILES, ids=tile_name, indirect=True)
def test_floats(tile):
    # These cover both dtypes, both layouts of B, and rows on and off a quad.
    random, m, k = np.random.default_rng(0), tile.rows + 3, 20 + 8 * tile.threads_down
    a, b = random_array(random, (m, k), np.float32), random_array(random, (k, 76), np.float32)
    assert_within_bound(gpu.prepare(b)(a), a, b)
    if tile in (_tiles.LARGE, _tiles.ONE_ROW):
        a, b = random_array(random, (2, m, k + 1), np.float16), random_array(random, (2, k + 1, 75), np.float16)
        assert_within_bound(gpu.matmul(a, b), a, b)


@pytest.mark.parametrize("tile", EIGHT_BIT_TILES, ids=tile_name, indirect=True)
def test_8_bits(tile):
    random, m, k = np.random.default_rng(0), tile.rows + 3, 80 + 16 * tile.threads_down
    a, b = random_array(random, (m, k), np.uint8), random_array(random, (k, 76), np.uint8)
    options = {"a_zero_point": np.arange(m) + 100, "b_zero_point": np.arange(76) + 90}
    stage = FixedPoint.from_scale(1e-4)
    if tile == _tiles.ONE_ROW:  # Mesa has room for it only with no sums to work out
        options["b_zero_point"] = 128
        product = gpu.prepare(b, **options, output=stage)(a)
    else:
        product = gpu.matmul(a, b, **options, output=stage)
    assert_same(product, exact_codes(exact_sums(a, b, **options), stage), np.int8)
