"""Plain IR on 128-bit vectors, which LLVM lowers for any CPU."""

from __future__ import annotations

from lowp._cpu.isa.base import Isa


class Portable(Isa):
    name = "portable"
