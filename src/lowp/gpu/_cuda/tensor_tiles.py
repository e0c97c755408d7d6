"""The tiles of the tensor-core kernels, and the choice among them. All were tuned on an H100."""

from __future__ import annotations

from typing import NamedTuple

from lowp.gpu._cuda.ptx import WARP_THREADS
from lowp.gpu._views import ceil_div

SLICE_BYTES = 128  # of depth, in each row of a stage
STRIP_ROWS = 16  # that one warp's instruction multiplies
# After its stages, a wgmma kernel's shared memory has a tile of ones, for summing A's rows, and each stage's barrier.
ONES_BYTES = 1024
BARRIER_BYTES = 8
_NEARLY_FULL = 0.7  # blocks for each multiprocessor


class TensorTile(NamedTuple):
    name: str  # mma, for sm_80 and later; or wgmma, for sm_90 alone, with one warp across and warps down in fours
    rows: int
    columns: int
    warps_down: int
    warps_across: int
    stages: int  # slices in shared memory

    @property
    def threads(self) -> int:
        return WARP_THREADS * self.warps_down * self.warps_across

    @property
    def row_step(self) -> int:
        """From one of a warp's strips of 16 rows to the next."""
        return STRIP_ROWS * self.warps_down

    @property
    def warp_columns(self) -> int:
        return self.columns // self.warps_across

    @property
    def stage_bytes(self) -> int:
        return SLICE_BYTES * (self.rows + self.columns)

    @property
    def shared_bytes(self) -> int:
        after_stages = ONES_BYTES + BARRIER_BYTES * self.stages if self.name == "wgmma" else 0
        return self.stages * self.stage_bytes + after_stages


# Largest first. Every mma tile fits 99 KiB of shared memory, the least that these chips give a block.
HOPPER_TILES = (
    TensorTile("wgmma", rows=128, columns=256, warps_down=8, warps_across=1, stages=4),
    TensorTile("wgmma", rows=64, columns=128, warps_down=4, warps_across=1, stages=4),
)
LARGE_TILES = (
    TensorTile("mma", rows=128, columns=128, warps_down=2, warps_across=2, stages=3),
    TensorTile("mma", rows=64, columns=128, warps_down=2, warps_across=2, stages=3),
)
SMALL_TILES = (
    TensorTile("mma", rows=32, columns=64, warps_down=2, warps_across=2, stages=4),
    TensorTile("mma", rows=32, columns=32, warps_down=2, warps_across=1, stages=6),
)
FEW_ROWS_TILE = TensorTile("mma", rows=16, columns=32, warps_down=1, warps_across=1, stages=12)
TENSOR_TILES = (*HOPPER_TILES, *LARGE_TILES, *SMALL_TILES, FEW_ROWS_TILE)


def choose_tensor_tile(multiprocessors: int, batch: int, m: int, n: int, *, hopper: bool) -> TensorTile:
    """The largest tile that nearly fills the chip."""
    if m <= FEW_ROWS_TILE.rows:
        return FEW_ROWS_TILE
    for tile in (*(HOPPER_TILES if hopper else LARGE_TILES), *SMALL_TILES):
        blocks = batch * ceil_div(m, tile.rows) * ceil_div(n, tile.columns)
        if m >= tile.rows and n >= tile.columns and blocks >= _NEARLY_FULL * multiprocessors:
            return tile
    return SMALL_TILES[-1]
