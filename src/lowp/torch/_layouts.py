"""The names of packed layouts, by which an exported program is read on any CPU and by any later release."""

from __future__ import annotations

from lowp._cpu import kernels
from lowp._cpu.isa.base import Isa
from lowp._cpu.kernels.base import Microkernel
from lowp._cpu.ops.block_product.panels import panel_columns

# The first exported programs name only a kernel. These were its layouts, for int8 weights and for blocks.
UNNAMED = {
    "amx": ("steps of 4x16 columns, depths 4/4/64", "blocks of 64 columns, unsigned"),
    "avx512_vnni": ("steps of 4x16 columns, depths 4/4/4", "blocks of 64 columns, unsigned"),
    "avx_vnni": ("steps of 2x8 columns, depths 4/4/4", "blocks of 16 columns, unsigned"),
    "avx512bw": ("steps of 4x16 columns, depths 4/4/4", "blocks of 64 columns, signed"),
    "avx2": ("steps of 8x8 columns, depths 4/4/4", "blocks of 16 columns, signed"),
    "neon_i8mm": ("steps of 2x8 columns, depths 8/8/8", "blocks of 16 columns, signed"),
    "neon_dot": ("steps of 2x8 columns, depths 4/8/8", "blocks of 16 columns, signed"),
    "neon": ("steps of 1x16 columns, depths 1/8/8", "blocks of 8 columns, signed"),
    "portable": ("steps of 2x4 columns, depths 4/4/4", "blocks of 8 columns, unsigned"),
}


def block_layout(isa: Isa) -> str:
    return f"blocks of {panel_columns(isa)} columns, {'unsigned' if isa.a_is_unsigned else 'signed'}"


def name_of(kernel: kernels.Kernel, has_blocks: bool) -> str:
    return block_layout(kernel.isa) if has_blocks else kernel.for_bytes.layout


def microkernel_with(layout: str) -> Microkernel:
    """One that can unpack int8 weights, or whose instruction set can unpack blocks. It need not run here."""
    for micro in (*(kernel.for_bytes for kernel in kernels.TABLE), *kernels.RETIRED):
        if layout in (micro.layout, block_layout(micro.isa)):
            return micro
    raise RuntimeError(f"this program's weights are packed as {layout!r}, which needs a later lowp; upgrade lowp")
