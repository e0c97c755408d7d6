"""What every plan is made of: equal blocks, a count of threads, and each thread's scratch."""

from __future__ import annotations

from typing import NamedTuple

from lowp._cpu.codegen.pack import CHUNK_DEPTH
from lowp._cpu.isa.base import Isa, round_up
from lowp._cpu.records import Queue, Worker

CYCLES_PER_THREAD = 8_000  # less work than this is not worth handing over
CYCLES_PER_TASK = 10_000_000  # so that Ctrl-C is seen soon


def parts(size: int, part: int) -> int:
    return -(-size // part)


def even_part(size: int, most: int, unit: int = 1, multiple: int = 1) -> int:
    """The size, in whole `unit`s, of equal parts of at most about `most`, whose count `multiple` divides."""
    units = max(parts(size, unit), 1)
    return parts(units, round_up(parts(units, max(most // unit, 1)), multiple)) * unit


def threads_for(cycles: int, threads: int) -> int:
    return max(1, min(threads, cycles // CYCLES_PER_THREAD))


def row_stride(size: int) -> int:
    """Short rows lie end to end. Long ones start on cache lines, but not all in the same few cache sets."""
    stride = size if size <= 128 else round_up(size, 64)
    return stride + 64 if stride % 512 == 0 else stride


class Schedule(NamedTuple):
    tasks: int
    threads: int
    cycles: int  # a rough estimate of the whole, on one thread
    scratch_bytes: int  # for each thread
    fields: dict[str, int]  # for the `Job`

    @property
    def workspace_bytes(self) -> int:
        return self.threads * self.scratch_bytes


def schedule(isa: Isa, tasks: int, threads: int, cycles: int, fields: dict[str, int], **regions: int) -> Schedule:
    """Lays out the scratch `regions`. Each has slack after it, since kernels work in whole vectors."""
    tile_bytes = max(4 * isa.tile_columns * (2 + 4 * isa.tile_rows), 2 * CHUNK_DEPTH * isa.vector_bytes)
    offset = Worker.size
    for name, size in {"tile": tile_bytes, **regions}.items():
        fields[f"{name}_at"] = offset
        offset += round_up(size + 8 * isa.lanes, 128)
    return Schedule(tasks, max(1, min(threads, tasks)), cycles, Queue.size + offset, fields)


def grid(m: int, k: int, n: int, rows: int, columns: int, depth: int) -> dict[str, int]:
    return {
        "m": m,
        "k": k,
        "n": n,
        "block_rows": rows,
        "block_columns": columns,
        "row_blocks": parts(m, rows),
        "column_blocks": parts(n, columns),
        "slice_depth": depth,
        "slices": max(parts(k, depth), 1),
    }


def task_count(matrices: int, fields: dict[str, int]) -> int:
    return matrices * fields["row_blocks"] * fields["column_blocks"]
