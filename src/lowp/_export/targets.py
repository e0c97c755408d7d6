"""The systems and kernels that a model can be exported for."""

from __future__ import annotations

import re
import sys
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from lowp._cpu import host, kernels
from lowp._cpu.isa.arm import Neon
from lowp._cpu.isa.x86 import X86
from lowp._cpu.kernels import Kernel
from lowp._cpu.kernels.base import Microkernel
from lowp._cpu.llvm import jit
from lowp._spec.checks import either

_TRIPLE = re.compile(r"(x86_64|aarch64)(-unknown|-pc|-none)?-linux(-gnu|-musl)?")
_FOREIGN_ISAS = {"x86_64": Neon, "aarch64": X86}
_USUAL_KERNELS = {"x86_64": "avx2", "aarch64": "neon"}
_USUAL_L2_BYTES = 512 * 1024  # a Raspberry Pi 5's


class ExportTarget(NamedTuple):
    architecture: str
    kernel: Kernel
    tuning: str
    l2_bytes: int

    @property
    def triple(self) -> str:
        return f"{self.architecture}-linux-gnu"

    @property
    def for_llvm(self) -> jit.Target:
        return jit.Target(f"{self.architecture}-unknown-linux-gnu", self.tuning)


def choose_target(triple: str | None, kernel_name: str | None) -> ExportTarget:
    """This machine's system and kernel by default. A kernel that runs here is tuned as a session's is."""
    match = _TRIPLE.fullmatch(f"{host.architecture()}-{sys.platform}" if triple is None else triple)
    if not match:
        found = "this machine's system" if triple is None else repr(triple)
        raise ValueError(f"--target must be x86_64-linux-gnu or aarch64-linux-gnu, not {found}")
    architecture = match[1]
    is_native = architecture == host.architecture()
    if kernel_name is None:
        kernel_name = kernels.choose(None).name if is_native else _USUAL_KERNELS[architecture]
    choices = {each.name: each for each in kernels.TABLE if not isinstance(each.isa, _FOREIGN_ISAS[architecture])}
    if kernel_name not in choices:
        is_known = any(each.name == kernel_name for each in kernels.TABLE)
        (other,) = _FOREIGN_ISAS.keys() - {architecture}
        fix = f"; that one needs --target {other}-linux-gnu" if is_known else ""
        raise ValueError(
            f"--kernel must be {either([*map(repr, choices)])} for {architecture}, not {kernel_name!r}{fix}"
        )
    kernel = choices[kernel_name]
    if is_native and kernel.is_usable(host.features()):
        return ExportTarget(architecture, exported(kernel), host.cpu_name(), host.l2_bytes())
    return ExportTarget(architecture, exported(kernel), "generic", _USUAL_L2_BYTES)


@cache
def exported(kernel: Kernel) -> Kernel:
    """The same kernel, for which planning runs no generated code and asks the system for nothing."""
    microkernels = {formats: _exported_micro(micro) for formats, micro in kernel.microkernels.items()}
    return replace(kernel, microkernels=microkernels, fallback=kernel.fallback and exported(kernel.fallback))


@cache
def _exported_micro(micro: Microkernel) -> Microkernel:
    return replace(micro, is_exported=True)
