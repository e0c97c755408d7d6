"""Every kernel that the CUDA back end can load."""

from lowp.gpu._cuda.float_kernel import FloatKernel
from lowp.gpu._cuda.packing import PackKernel
from lowp.gpu._cuda.plain_kernels import CopyKernel, FinishKernel, LineSums
from lowp.gpu._cuda.tensor_kernel import TensorKernel
from lowp.gpu._cuda.tensor_tiles import TENSOR_TILES
from lowp.gpu._tiles import TILES

BOTH = (False, True)
VARIANTS = [
    *(TensorKernel(tile, "f16", 2, with_c=with_c) for tile in TENSOR_TILES for with_c in BOTH),
    *(
        TensorKernel(tile, a_type, itemsize, row_sums)
        for tile in TENSOR_TILES
        for a_type in ("s8", "u8")
        for itemsize in (1, 4)
        for row_sums in BOTH
    ),
    *(FloatKernel(tile, with_c) for tile in TILES for with_c in BOTH),
    *map(CopyKernel, (1, 2, 4)),
    *map(PackKernel, (1, 2)),
    *map(LineSums, ("s8", "u8")),
    *map(FinishKernel, (None, "double", "double_up", "single", "floor", "nearest")),
]


def tile_name(tile):
    return f"{tile.name}-{tile.rows}x{tile.columns}-{tile.threads}"


def variant_name(kernel):
    fields = (tile_name(value) if name == "tile" else f"{name}={value}" for name, value in vars(kernel).items())
    return "-".join([type(kernel).__name__, *fields])
