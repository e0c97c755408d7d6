"""The tiles of the kernels that use no tensor cores: all of wgpu's, and float32 on CUDA.

Depth is counted in steps. A step is one float, or one word of four 8-bit values. A quad is four steps of a row of A,
or one step of four columns of B.
"""

from __future__ import annotations

from typing import NamedTuple

from lowp.gpu._views import ceil_div

QUAD_BYTES = 16  # four words
LANES_ACROSS = 8  # each 32 threads of a `Tiled` kernel are 8 across and 4 down


class Tiled(NamedTuple):
    """Slices of A and B go through workgroup memory. The next slice is fetched while this one is multiplied."""

    rows: int
    columns: int
    steps: int  # in a slice
    own_rows: int  # of one thread's sums
    own_columns: int
    transposed: bool = False  # whether a quad in A's slice is one step of four rows
    unrolled: bool = True  # whether the loop over a slice is written out

    @property
    def name(self) -> str:
        return "tiled"

    @property
    def threads_down(self) -> int:
        return self.rows // self.own_rows

    @property
    def threads_across(self) -> int:
        return self.columns // self.own_columns

    @property
    def threads(self) -> int:
        return self.threads_down * self.threads_across

    @property
    def quads_deep(self) -> int:
        return self.steps // 4

    @property
    def quads_across(self) -> int:
        return self.columns // 4

    @property
    def a_pitch(self) -> int:
        """Quads from one four steps of A's slice to the next, with padding against bank conflicts."""
        return self.rows + max(8 // self.quads_deep, 1)

    @property
    def a_quads(self) -> int:
        return self.quads_deep * self.a_pitch

    @property
    def b_quads(self) -> int:
        return self.steps * self.quads_across

    @property
    def rows_together(self) -> int:
        """How many neighbouring rows a thread copies, and owns, at a time."""
        return 4 if self.transposed else 1

    @property
    def a_copies(self) -> int:
        """How many times each thread copies `rows_together` quads, for one slice."""
        return self.rows // self.rows_together * self.quads_deep // self.threads

    @property
    def b_copies(self) -> int:
        return self.b_quads // self.threads

    @property
    def shared_bytes(self) -> int:
        return QUAD_BYTES * (self.a_quads + self.b_quads)

    def own_row(self, index: int) -> int:
        """How far one of a thread's rows lies below its first."""
        group, within = divmod(index, self.rows_together)
        return group * self.rows_together * self.threads_down + within


class FewRows(NamedTuple):
    """B is read straight from its buffer. A column of threads shares out the depth of each four columns."""

    rows: int
    threads_down: int
    threads_across: int = 8

    @property
    def name(self) -> str:
        return "few_rows"

    @property
    def columns(self) -> int:
        return 4 * self.threads_across

    @property
    def threads(self) -> int:
        return self.threads_down * self.threads_across

    @property
    def shared_bytes(self) -> int:
        return QUAD_BYTES * self.threads * self.rows

    @property
    def halves(self) -> list[int]:
        """How many threads add a neighbour's sums to their own, in each round of adding them up."""
        return [self.threads >> turn for turn in range(1, self.threads_down.bit_length())]


Tile = Tiled | FewRows

# These three were the fastest on an H100: LARGE for floats and MEDIUM for 8 bits at 4096x4096x4096, and ONE_ROW at
# 1x4096x4096. The other tiles, and every threshold below, are guesses.
LARGE = Tiled(rows=128, columns=64, steps=16, own_rows=8, own_columns=8, transposed=True)
MEDIUM = Tiled(rows=64, columns=64, steps=16, own_rows=4, own_columns=4)
ONE_ROW = FewRows(rows=1, threads_down=128)
FOUR_ROWS = FewRows(rows=4, threads_down=32)
# These, and LARGE, fit the least that OpenGL ES 3.1 allows: 128 threads and 16 KiB.
SMALL = Tiled(rows=32, columns=32, steps=32, own_rows=2, own_columns=4)
SHALLOW = FewRows(rows=4, threads_down=8)

_MOST_FEW_ROWS = 16


class Capacity(NamedTuple):
    """What the choice of a tile needs to know about a device."""

    threads: int  # the most in a workgroup
    shared_bytes: int
    busy_workgroups: int  # the fewest that keep the device busy


def choose_tile(capacity: Capacity, batch: int, m: int, k: int, n: int, *, floats: bool) -> Tile:
    def fits(tile: Tile) -> bool:
        # 8-bit kernels may add up the sums of B's columns as one more row, and of A's rows as another.
        extra = 2 * QUAD_BYTES * tile.threads if isinstance(tile, FewRows) and not floats else 0
        return tile.threads <= capacity.threads and tile.shared_bytes + extra <= capacity.shared_bytes

    if m <= _MOST_FEW_ROWS:
        quads_deep = ceil_div(k, 4 if floats else 16)
        deep = [ONE_ROW, ONE_ROW._replace(threads_down=32), FOUR_ROWS] if m == 1 else [FOUR_ROWS]
        return next((tile for tile in deep if fits(tile) and quads_deep >= tile.threads_down), SHALLOW)
    for tile in [LARGE, MEDIUM] if floats else [MEDIUM]:
        if fits(tile) and batch * (m // tile.rows) * (n // tile.columns) >= capacity.busy_workgroups:
            return tile
    return SMALL


TILES = (LARGE, MEDIUM, SMALL, ONE_ROW, ONE_ROW._replace(threads_down=32), FOUR_ROWS, SHALLOW)
