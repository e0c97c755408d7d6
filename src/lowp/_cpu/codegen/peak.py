"""A loop of nothing but the multiply instruction, on registers: the limit that a kernel can approach."""

from __future__ import annotations

from lowp._cpu.ir import I32, I64, PTR, Module
from lowp._cpu.isa import Isa

_CHAINS = 12  # enough to hide the latency, within sixteen registers


def peak_loop(module: Module, isa: Isa) -> None:
    """`peak(memory, turns)` gives the number of products. It loads and stores 1 KiB, so that none is optimized away."""
    code = module.function("peak", [PTR, I64], I64)
    memory, turns = code.arguments
    slots = [memory + isa.vector_bytes * index for index in range(_CHAINS + 1)]
    operand, *sums = (code.variable(slot.load(I32 * isa.lanes)) for slot in slots)
    isa.begin_task(code)
    with code.loop(0, turns):
        updated, products = isa.peak_step(code, [total.get() for total in sums], operand.get())
        for total, value in zip(sums, updated, strict=True):
            total.set(value)
    isa.end_task(code)
    for slot, total in zip(slots[1:], sums, strict=True):
        slot.store(total)
    code.leave(turns * products)
