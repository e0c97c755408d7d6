"""Intel AMX: eight tile registers of 16 rows by 64 bytes. Its vector instructions are AVX-512's."""

from __future__ import annotations

from collections.abc import Sequence

from lowp._cpu.isa.vnni import Avx512Vnni
from lowp._cpu.llvm.ir import I8, Function, Operand


class Amx(Avx512Vnni):
    features = (*Avx512Vnni.features, "amx-tile", "amx-int8")

    def instruction(self, code: Function, name: str, registers: Sequence[int] = (), *operands: Operand) -> None:
        code.call(f"llvm.x86.{name}", None, *(code.value(register, I8) for register in registers), *operands)
