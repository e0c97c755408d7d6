"""AVX-512 without VNNI, as on Skylake-SP: AVX2's instructions on 512-bit registers."""

from __future__ import annotations

from lowp._cpu.isa.avx2 import Avx2


class Avx512Bw(Avx2):
    name = "avx512bw"
    features = ("avx512f", "avx512bw", "avx512dq", "avx512vl")
    lanes = strip_columns = 16
    tile_strips = 4
    tile_bundles = 4
    products_per_cycle = 40

    def is_usable(self, features: frozenset[str]) -> bool:
        return super().is_usable(features) and "avx512vnni" not in features  # which does the same in one instruction
