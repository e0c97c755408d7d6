"""Which kernel and tile suit a product on an adapter."""

from __future__ import annotations

from typing import NamedTuple


class Tile(NamedTuple):
    """The part of the result that one workgroup computes, and the depth that it takes at a time."""

    kernel: str
    rows: int
    depth: int
    columns: int
    threads_down: int
    threads_across: int

    @property
    def threads(self) -> int:
        return self.threads_down * self.threads_across

    @property
    def workgroup_bytes(self) -> int:
        """For float operands, which need the most."""
        if self.kernel == "few_rows":
            return self.threads * 6 * 16  # a Share is six vectors
        return (self.rows + self.columns) * self.depth * 4


# No tile tried on Mesa's llvmpipe clearly beat SOFTWARE. The others are customary sizes, not measured on any GPU.
FEW_ROWS = Tile("few_rows", rows=4, depth=32, columns=32, threads_down=8, threads_across=8)
LARGE = Tile("tiled", rows=128, depth=16, columns=128, threads_down=16, threads_across=16)
MEDIUM = Tile("tiled", rows=64, depth=16, columns=64, threads_down=16, threads_across=8)
SOFTWARE = Tile("tiled", rows=64, depth=32, columns=64, threads_down=8, threads_across=8)
# This and FEW_ROWS fit the least that OpenGL ES 3.1 allows: 128 threads and 16 KiB.
SMALL = Tile("tiled", rows=32, depth=16, columns=32, threads_down=8, threads_across=8)

# For each kind of adapter, best first: a tile, and the fewest workgroups of it that keep the device busy.
_CANDIDATES = {
    "discrete": [(LARGE, 128), (MEDIUM, 64)],
    "integrated": [(MEDIUM, 16)],
    "unknown": [(MEDIUM, 16)],
    "software": [(SOFTWARE, 0)],
}


def choose_tile(kind: str, max_threads: int, max_workgroup_bytes: int, batch: int, m: int, n: int) -> Tile:
    if m <= FEW_ROWS.rows:
        return FEW_ROWS
    for tile, workgroups in _CANDIDATES[kind]:
        fits = tile.threads <= max_threads and tile.workgroup_bytes <= max_workgroup_bytes
        if fits and batch * (m // tile.rows) * (n // tile.columns) >= workgroups:
            return tile
    return SMALL
