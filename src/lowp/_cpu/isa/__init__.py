"""The instruction sets. A new one is a module here and a line in `REGISTRY`, which also gets it tested."""

from __future__ import annotations

import os
from functools import cache

from lowp._cpu import host
from lowp._cpu.isa.amx import Amx
from lowp._cpu.isa.avx2 import Avx2
from lowp._cpu.isa.avx512_vnni import Avx512Vnni
from lowp._cpu.isa.avx512bw import Avx512Bw
from lowp._cpu.isa.avx_vnni import AvxVnni
from lowp._cpu.isa.base import Isa
from lowp._cpu.isa.neon import Neon
from lowp._cpu.isa.neon_dot import NeonDot
from lowp._cpu.isa.neon_i8mm import NeonI8mm
from lowp._cpu.isa.portable import Portable
from lowp._spec.checks import either

__all__ = ["REGISTRY", "Isa", "choose", "kernels", "usable"]

# Best first. AMX moves to the front once it has run on hardware.
REGISTRY: list[Isa] = [
    Avx512Vnni(),
    Amx(),
    AvxVnni(),
    Avx512Bw(),
    Avx2(),
    NeonI8mm(),
    NeonDot(),
    Neon(),
    Portable(),
]


@cache
def usable() -> dict[str, Isa]:
    return {isa.name: isa for isa in REGISTRY if isa.is_usable(host.features())}


def kernels() -> list[str]:
    """The names of the kernels that run on this CPU, best first."""
    return list(usable())


def choose(kernel: object) -> Isa:
    """The instruction set named by `kernel`, else by LOWP_KERNEL, else the best."""
    source, name = ("LOWP_KERNEL", os.environ.get("LOWP_KERNEL") or None) if kernel is None else ("kernel", kernel)
    if name is None:
        return next(iter(usable().values()))
    if not isinstance(name, str) or name not in usable():
        error = ValueError if isinstance(name, str) else TypeError
        raise error(f"{source} must be one that runs on this CPU, {either([*map(repr, usable())])}, not {name!r}")
    return usable()[name]
