"""AVX-512 VNNI: the same instructions on thirty-two 512-bit registers."""

from __future__ import annotations

from lowp._cpu.isa.avx_vnni import AvxVnni


class Avx512Vnni(AvxVnni):
    name = "avx512_vnni"
    features: tuple[str, ...] = ("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
    lanes = strip_columns = 16
    tile_rows, tile_strips = 6, 4
    masks_stores = True
    tile_bundles = 4
    products_per_cycle = 96
