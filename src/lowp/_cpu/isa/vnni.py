"""VNNI: vpdpbusd and vpdpwssd, on 256-bit or 512-bit registers."""

from __future__ import annotations

from lowp._cpu.isa.x86 import X86
from lowp._cpu.llvm.ir import I32, Value


class AvxVnni(X86):
    features: tuple[str, ...] = ("avx2", "fma", "f16c", "avxvnni")
    lanes = 8
    byte_multiply = "quads"

    def _accumulate(self, instruction: str, sums: Value, x: Value, y: Value) -> Value:
        # LLVM 20 wants int32 operands here; later versions upgrade that form to their own.
        name = f"llvm.x86.avx512.{instruction}.{32 * self.lanes}"
        return sums.code.call(name, sums.type, sums, x.view(I32), y.view(I32))

    def dot_pairs(self, sums: Value, x: Value, y: Value) -> Value:
        return self._accumulate("vpdpwssd", sums, x, y)

    def dot_quads(self, sums: Value, a: Value, b: Value) -> Value:
        return self._accumulate("vpdpbusd", sums, a, b)


class Avx512Vnni(AvxVnni):
    features: tuple[str, ...] = ("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
    lanes, registers = 16, 32
    masks_stores = True
