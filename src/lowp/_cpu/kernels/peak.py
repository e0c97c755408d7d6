"""A loop of nothing but the multiply instruction, on registers: the limit that a microkernel can approach."""

from __future__ import annotations

from lowp._cpu.kernels.base import Microkernel
from lowp._cpu.llvm.ir import I32, I64, Module
from lowp._cpu.llvm.records import Integer, Pointer, Signature

_CHAINS = 12  # enough to hide the latency, within sixteen registers
MEMORY_BYTES = 1024


class Peak(Signature, returns=I64):
    """Gives the number of products. It loads and stores `memory`, so that none is optimized away."""

    memory: Pointer
    turns: Integer


def peak_loop(module: Module, micro: Microkernel) -> None:
    peak = Peak.define(module)
    code, vector = peak.code, I32 * micro.lanes
    slots = [peak.memory + vector.size * index for index in range(_CHAINS + 1)]
    operand, *sums = (code.variable(slot.load(vector)) for slot in slots)
    with micro.configured(code), code.loop(0, peak.turns):
        updated, products = micro.peak_step(code, [total.get() for total in sums], operand.get())
        for total, value in zip(sums, updated, strict=True):
            total.set(value)
    for slot, total in zip(slots[1:], sums, strict=True):
        slot.store(total)
    code.leave(peak.turns * products)
