"""A depthwise convolution's blocks and threads, as pure functions of its sizes."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from lowp._cpu.isa.base import Isa
from lowp._cpu.ops.blocks import CYCLES_PER_TASK, Cut, split
from lowp._cpu.ops.depthwise.driver import element_bytes, tile_bundles
from lowp._cpu.sizes import even_part, parts, round_up
from lowp._spec.window import Window

_RING_BYTES = 24 << 10  # tuned on Zen 5
_MOST_CHANNELS = 256  # tuned on Zen 5
_MOST_RING_ELEMENTS = 2 << 20
_LEAST_FILL = 7 / 8  # of a bundle's vectors
_STEPS_PER_STAGE, _CYCLES_PER_LINE = 4, 100  # rough costs


class DepthwiseBlocks(NamedTuple):
    """Each task does a block of `lines` by `pixels` by `channels`."""

    lines: int
    pixels: int
    channels: int
    tasks: int
    threads: int
    cycles: int


def bundle_pixels(isa: Isa, channels: int) -> int:
    """The fewest pixels whose channels fill their vectors well."""
    sizes = itertools.count(channels, channels)
    return next(size for size in sizes if size >= _LEAST_FILL * round_up(size, isa.vector_bytes)) // channels


def phases(window: Window) -> tuple[int, int]:
    """How many phases a line of the ring has, and how many more pixels than outputs each phase holds."""
    return min(window.stride[1], window.extent(1, 1)), (window.extent(1, 1) - 1) // window.stride[1]


def _most_channels(window: Window) -> int:
    """How many channels fit in scratch, in a block one pixel wide."""
    count, extra = phases(window)
    return _MOST_RING_ELEMENTS // (window.extent(0, 1) * count * (1 + extra))


def ring_fits(isa: Isa, window: Window, channels: int) -> bool:
    """Whether the smallest ring of lines fits in scratch; with a vast dilation it may not."""
    return _most_channels(window) >= max(channels if bundle_pixels(isa, channels) > 1 else 0, isa.vector_bytes)


def plan(isa: Isa, window: Window, out_shape: tuple[int, ...], group: int, threads: int) -> DepthwiseBlocks:
    images, out_height, out_width, n = out_shape
    bundle = bundle_pixels(isa, n)
    ring_lines = window.extent(0, 1)
    phase_count, extra = phases(window)
    channels = n if bundle > 1 else min(even_part(n, min(_most_channels(window), _MOST_CHANNELS), isa.vector_bytes), n)

    def pixels_within(elements: int) -> int:
        return elements // (ring_lines * phase_count * channels) - extra

    # The ring fits the level 1 cache, unless the pixels that neighbouring blocks share would then dominate.
    unit, cached = tile_bundles(isa) * bundle, pixels_within(_RING_BYTES // element_bytes(group))
    steps = parts(window.size[0] * window.size[1], group)
    pixel_steps, steps_per_cycle = channels * (steps + _STEPS_PER_STAGE), 2 * isa.lanes
    # A task does at least one line of its block, so that line must be short enough for Ctrl-C to be seen soon.
    brief = max(CYCLES_PER_TASK * steps_per_cycle // pixel_steps, unit)
    most = min(max(cached, 2 * extra, unit), pixels_within(_MOST_RING_ELEMENTS), brief)
    pixels = even_part(out_width, most, unit if unit <= most else 1)

    columns = parts(out_width, pixels) * parts(n, channels)
    cycles = images * columns * out_height * (pixels * pixel_steps // steps_per_cycle + _CYCLES_PER_LINE)
    # Threads split the lines, as the layers before and after will, unless they would share too many.
    cuts = Cut(out_height, least=ring_lines), Cut(columns, most=1)
    blocks = split(cycles, threads, images, *cuts, by_columns=out_height < 2 * ring_lines)
    return DepthwiseBlocks(blocks.rows, pixels, channels, blocks.tasks, blocks.threads, cycles)
