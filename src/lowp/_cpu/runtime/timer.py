"""The CPU's own timer, which says when signals are due. Estimates cannot: subnormals alone can cost 100 times more."""

from __future__ import annotations

from lowp._cpu.llvm.ir import I64, Function, Value

_CHECKS_PER_SECOND = 100
_X86_TICKS_PER_SECOND = 3_000_000_000  # about: the counter runs at the CPU's nominal rate


def cycles_between_looks(architecture: str) -> int:
    """By the plan's estimates. Where there is no timer, every look finds that signals are due."""
    return 200_000 if architecture in ("x86_64", "aarch64") else 30_000_000


def now(code: Function, architecture: str) -> Value:
    if architecture == "x86_64":
        return code.call("llvm.readcyclecounter", I64)
    if architecture == "aarch64":
        return code.system_register("cntvct_el0")
    return code.value(1)


def period(code: Function, architecture: str) -> Value:
    """The ticks from one check for signals to the next."""
    if architecture == "x86_64":
        return code.value(_X86_TICKS_PER_SECOND // _CHECKS_PER_SECOND)
    if architecture == "aarch64":
        return code.system_register("cntfrq_el0") // _CHECKS_PER_SECOND
    return code.value(0)
