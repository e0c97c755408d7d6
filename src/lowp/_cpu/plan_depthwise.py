"""Blocks, threads and scratch for `codegen/depthwise.py`, as pure functions of sizes."""

from __future__ import annotations

import itertools

from lowp._cpu.isa.base import Isa, round_up
from lowp._cpu.schedule import CYCLES_PER_TASK, Schedule, even_part, grid, parts, schedule, task_count, threads_for
from lowp._spec.window import Window

_RING_BYTES = 24 << 10  # tuned on Zen 5, like the next
_MOST_CHANNELS = 256
_MOST_RING_BYTES = 4 << 20


def bundle_pixels(isa: Isa, channels: int) -> int:
    """The fewest pixels whose channels fill seven eighths of their vectors."""
    sizes = itertools.count(channels, channels)
    return next(size for size in sizes if 8 * size >= 7 * round_up(size, isa.vector_bytes)) // channels


def _phases(window: Window) -> tuple[int, int]:
    """How many there are, and each one's pixels beyond one for each output."""
    return min(window.stride[1], window.extent(1, 1)), (window.extent(1, 1) - 1) // window.stride[1]


def _most_channels(window: Window) -> int:
    """How many fit in scratch, in a block one pixel wide."""
    phases, extra = _phases(window)
    return _MOST_RING_BYTES // (window.extent(0, 1) * phases * (1 + extra))


def suits_depthwise(isa: Isa, window: Window, channels: int) -> bool:
    """Whether the smallest ring of lines fits in scratch; a vast dilation may not."""
    return _most_channels(window) >= max(channels if bundle_pixels(isa, channels) > 1 else 0, isa.vector_bytes)


def plan_depthwise(isa: Isa, window: Window, out_shape: tuple[int, ...], steps: int, threads: int) -> Schedule:
    """`steps` is the number of multiplies in a window."""
    images, out_height, out_width, n = out_shape
    bundle, ring_lines, (phases, extra) = bundle_pixels(isa, n), window.extent(0, 1), _phases(window)
    channels = n if bundle > 1 else min(even_part(n, min(_most_channels(window), _MOST_CHANNELS), isa.vector_bytes), n)

    def pixels_within(size: int) -> int:
        return size // (ring_lines * phases * channels) - extra

    # The ring fits the level 1 cache, unless the pixels that neighbouring blocks share would then dominate.
    unit = isa.tile_bundles * bundle
    most = min(max(pixels_within(_RING_BYTES), 2 * extra, unit), pixels_within(_MOST_RING_BYTES))
    pixels = even_part(out_width, most, unit if unit <= most else 1)

    line_cycles = pixels * channels * (steps + 4) // (2 * isa.lanes) + 100
    columns = images * parts(out_width, pixels) * parts(n, channels)
    cycles = columns * out_height * line_cycles
    threads = threads_for(cycles, threads)
    lines = even_part(out_height, CYCLES_PER_TASK // line_cycles, 1, parts(threads, max(columns, 1)))

    fields = grid(out_width, steps, n, pixels, channels, steps)
    fields |= {"block_lines": lines, "line_blocks": parts(out_height, lines), "staged_stride": channels}
    fields |= {"phases": phases, "phase_stride": (pixels + extra) * channels, "extra_pixels": extra}
    fields["ring_stride"] = round_up(phases * fields["phase_stride"], isa.vector_bytes)
    fields["bundle_bytes"] = bundle * channels
    overrun = unit * channels + isa.vector_bytes  # of a line's last tile
    regions = {"staged": ring_lines * fields["ring_stride"] + overrun, "taps": 32 * steps}
    regions["results"] = 8 * (pixels * channels + overrun)
    return schedule(isa, task_count(images * fields["line_blocks"], fields), threads, cycles, fields, **regions)
