"""Blocks, tiles and the order of adapters. None of this needs a device."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lowp.gpu import Adapter, _tiles
from lowp.gpu._adapters import rank
from lowp.gpu._views import K, M, N, dense_view, merge_axes, result_blocks
from lowp.gpu._wgpu.adapters import can_compute
from lowp.gpu._wgpu.blocks import MAX_BLOCK_DEPTH, Limits, choose_steps

LIMITS = Limits(2**40, 2**27, binding_alignment=256, workgroups=65535)
LARGE_GPU, LEAST_GPU = _tiles.Capacity(1024, 49152, 120), _tiles.Capacity(128, 16352, 16)
sizes = st.integers(0, 30).flatmap(lambda power: st.integers(1, 2**power))


def views_of(a_batch, b_batch, m, k, n):
    batch = np.broadcast_shapes(a_batch, b_batch)
    views = {
        "a": dense_view(4, (*a_batch, m, k), len(batch), constant_along=N),
        "b": dense_view(4, (*b_batch, k, n), len(batch), constant_along=M),
        "out": dense_view(4, (*batch, m, n), len(batch), constant_along=K),
    }
    return merge_axes((*batch, m, k, n), views)


@given(sizes, sizes, sizes, sizes)
def test_a_block_of_any_product_fits_the_limits(batch, m, k, n):
    box, views = views_of((batch,), (batch,), m, k, n)
    batch, m, k, n = choose_steps(box, [[view] for view in views.values()], _tiles.SMALL, LIMITS, 2**31)
    last_of_a = np.dot([batch - 1, m - 1, k - 1], np.array([box[M] * box[K], box[K], 1], object))
    last_of_b = np.dot([batch - 1, k - 1, n - 1], np.array([box[K] * box[N], box[N], 1], object))
    last_of_out = np.dot([batch - 1, m - 1, n - 1], np.array([box[M] * box[N], box[N], 1], object))
    assert 4 * max(last_of_a, last_of_b, last_of_out) + 256 < 2**27
    assert max(batch, m / 32, n / 32) <= 65535
    assert k <= MAX_BLOCK_DEPTH
    assert batch * m * k * n <= 2**31


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 5)), min_size=4, max_size=4))
def test_blocks_cover_each_term_once(axes):
    box, steps = zip(*axes, strict=True)
    visits = np.zeros(box, int)
    for block in result_blocks(box, steps):
        for corner, extent in block.depth_slices(steps[K]):
            visits[tuple(slice(start, start + size) for start, size in zip(corner, extent, strict=True))] += 1
    assert np.all(visits == 1)


@pytest.mark.parametrize(
    ("a_batch", "b_batch", "box"),
    [((6, 5), (), (1, 60, 3, 4)), ((6, 5), (6, 5), (30, 2, 3, 4)), ((1, 5), (6, 1), (6, 10, 3, 4))],
)
def test_batch_axes_merge(a_batch, b_batch, box):
    assert views_of(a_batch, b_batch, 2, 3, 4)[0] == box


def test_single_rows_merge_only_where_b_is_shared():
    assert views_of((6,), (), 1, 3, 4)[0] == (1, 6, 3, 4)
    assert views_of((6,), (6,), 1, 3, 4)[0] == (6, 1, 3, 4)


@pytest.mark.parametrize(
    ("capacity", "m", "floats", "tile"),
    [
        (LARGE_GPU, 4096, True, _tiles.LARGE),
        (LARGE_GPU, 4096, False, _tiles.MEDIUM),
        (LARGE_GPU, 128, True, _tiles.MEDIUM),
        (LARGE_GPU, 17, True, _tiles.SMALL),
        (LARGE_GPU, 16, True, _tiles.FOUR_ROWS),
        (LARGE_GPU, 1, True, _tiles.ONE_ROW),
        (LARGE_GPU, 1, False, _tiles.ONE_ROW),
        (LEAST_GPU, 4096, True, _tiles.LARGE),
        (LEAST_GPU, 4096, False, _tiles.SMALL),
        (LEAST_GPU, 1, False, _tiles.SHALLOW),
    ],
)
def test_the_tile_follows_the_adapter_and_the_shape(capacity, m, floats, tile):
    assert _tiles.choose_tile(capacity, 1, m, 4096, 4096, floats=floats) == tile


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("3.3.0 NVIDIA 580.178", False),
        ("4.2 (Core Profile) Mesa 23.0.4", False),
        ("4.6 (Core Profile) Mesa 22.3.6", True),
        ("OpenGL ES 3.0 Mesa 22.3.6", False),
        ("OpenGL ES 3.1 Mesa 22.3.6", True),
    ],
)
def test_opengl_needs_a_version_with_compute_shaders(version, expected):
    assert can_compute(Adapter("chip", "gles", "unknown", version)) == expected


def test_software_adapters_come_last_and_say_so():
    order = [("vulkan", "discrete"), ("vulkan", "integrated"), ("gles", "integrated"), ("gles", "unknown")]
    ordered = [Adapter("chip", backend, kind, "") for backend, kind in [*order, ("vulkan", "software")]]
    assert sorted(ordered[2:] + ordered[1::-1], key=rank) == ordered
    assert str(ordered[0]) == "chip on vulkan (discrete GPU)"
    assert str(ordered[-1]) == "chip on vulkan (software, runs on the CPU)"
