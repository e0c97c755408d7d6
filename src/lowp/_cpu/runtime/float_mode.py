"""A thread's rounding direction and its treatment of subnormals, which other libraries may have changed."""

from __future__ import annotations

from lowp._cpu.llvm.ir import I32, I64, Function, Operand, Value

_MXCSR_DEFAULT, _MXCSR_FLAGS = 0x1F80, 0x3F  # nearest, no flushing, no traps; and the flags that only record


def _read(code: Function, architecture: str) -> Value:
    """0 for IEEE 754's default, and on architectures that lowp does not know."""
    if architecture == "x86_64":
        slot = code.stack(I32.size)
        code.call("llvm.x86.sse.stmxcsr", None, slot)
        return (slot.load(I32) & ~_MXCSR_FLAGS ^ _MXCSR_DEFAULT).to(I64)
    if architecture == "aarch64":
        return code.call("llvm.aarch64.get.fpcr", I64)
    return code.value(0)


def _write(code: Function, architecture: str, mode: Operand) -> None:
    if architecture == "x86_64":
        slot = code.stack(I32.size)
        slot.store(code.value(mode).to(I32) ^ _MXCSR_DEFAULT)
        code.call("llvm.x86.sse.ldmxcsr", None, slot)
    elif architecture == "aarch64":
        code.call("llvm.aarch64.set.fpcr", None, mode)


def enter_default(code: Function, architecture: str) -> Value:
    """Gives the mode from before."""
    mode = _read(code, architecture)
    with code.when(mode != 0):
        _write(code, architecture, 0)
    return mode


def restore(code: Function, architecture: str, mode: Value) -> None:
    with code.when(mode != 0):
        _write(code, architecture, mode)
