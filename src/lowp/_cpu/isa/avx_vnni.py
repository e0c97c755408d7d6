"""AVX-VNNI: vpdpbusd on sixteen 256-bit registers."""

from __future__ import annotations

from lowp._cpu.ir import I32, Value
from lowp._cpu.isa.x86 import X86


class AvxVnni(X86):
    name = "avx_vnni"
    features: tuple[str, ...] = ("avx2", "avxvnni")
    lanes = strip_columns = 8
    tile_rows, tile_strips = 6, 2
    dots_bytes = True
    products_per_cycle = 64

    def _accumulate(self, instruction: str, sums: Value, x: Value, y: Value) -> Value:
        # LLVM 20 wants int32 operands here; later versions upgrade that form to their own.
        name = f"llvm.x86.avx512.{instruction}.{32 * self.lanes}"
        return sums.code.call(name, sums.type, sums, x.view(I32), y.view(I32))

    def dot_pairs(self, sums: Value, x: Value, y: Value) -> Value:
        return self._accumulate("vpdpwssd", sums, x, y)

    def dot_quads(self, sums: Value, a: Value, b: Value) -> Value:
        return self._accumulate("vpdpbusd", sums, a, b)
