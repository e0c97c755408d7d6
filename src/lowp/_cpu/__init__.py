"""The CPU back end's front door. Public calls use these names, and know nothing of strides, panels or records."""

from lowp._cpu import host
from lowp._cpu.block_products import PreparedBlocks
from lowp._cpu.convolutions import ONCE, REPEATED, Filters
from lowp._cpu.kernels import choose as choose_kernel
from lowp._cpu.kernels import kernels as kernel_names
from lowp._cpu.llvm import cache as kernel_cache
from lowp._cpu.peak import peak_gops
from lowp._cpu.products import LateProduct, PreparedProduct
from lowp._cpu.reductions import last_axis_sums, requantize
from lowp._cpu.runtime.threads import Team, get_num_threads, set_num_threads

__all__ = [
    "ONCE",
    "REPEATED",
    "Filters",
    "LateProduct",
    "PreparedBlocks",
    "PreparedProduct",
    "Team",
    "choose_kernel",
    "get_num_threads",
    "host",
    "kernel_cache",
    "kernel_names",
    "last_axis_sums",
    "peak_gops",
    "requantize",
    "set_num_threads",
]
