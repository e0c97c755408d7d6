"""From attention's operands to its dispatch: how rows are shared among tasks, and the scratch that each needs."""

from __future__ import annotations

from lowp._cpu.isa.base import Isa
from lowp._cpu.kernels.copy import Matrix, copier
from lowp._cpu.llvm.ir import F32
from lowp._cpu.ops.attention.driver import (
    BAND_ROWS,
    AttentionAxis,
    AttentionJob,
    AttentionTask,
    BandRow,
    attention,
    panel_columns,
)
from lowp._cpu.ops.attention.softmax import LANES
from lowp._cpu.ops.blocks import Blocks, Cut, split
from lowp._cpu.program import Array, Code, Dispatch, Machine, Scratch
from lowp._cpu.sizes import parts, round_up, row_stride
from lowp._spec.attention import Zeroed
from lowp._spec.symbols import smaller, where

# Guesses
_CYCLES_PER_ROW = 100
_CYCLES_TO_WEIGH_VECTOR = 12
_ROWS_TO_PACK = 3  # packing the keys takes as long as this many rows do
_LEAST_TASK_ROWS = 16 * _ROWS_TO_PACK  # each task packs its keys again


def _blocks(isa: Isa, machine: Machine, matrices: int, m: int, keys: int, floats_per_key: int) -> Blocks:
    row_cycles = parts(keys, isa.lanes) * (floats_per_key // 2 + _CYCLES_TO_WEIGH_VECTOR) + _CYCLES_PER_ROW
    cycles = matrices * (m + _ROWS_TO_PACK) * row_cycles
    return split(cycles, machine.threads, matrices, Cut(m, unit=BAND_ROWS, least=_LEAST_TASK_ROWS))


def lower(
    isa: Isa,
    zeroed: Zeroed,
    machine: Machine,
    query: Array,
    key: Array,
    value: Array,
    scale: Array,
    starts: Array,
    ends: Array,
    bias: Array | None = None,
    *,
    out: Array,
) -> list[Dispatch]:
    """The shapes are the graph's, with none left to broadcast. Only `key` may have a last axis that is strided."""
    if not out.layout.nbytes:
        return []
    batch, heads, queries, depth = query.layout.shape
    _, key_heads, keys, width = value.layout.shape
    group = heads // key_heads  # how many heads share each head of keys
    by_row = {"query": query, "bias": bias or query, "starts": starts, "ends": ends}
    strides = {name: array.layout.strides for name, array in by_row.items()}
    strides["out"] = out.layout.transposed(1, 2).strides

    def moves(axis: int, length: int, rows: int = 1, moves_keys: bool = True) -> dict[str, int]:
        """An `AttentionAxis`, each of whose steps passes `rows` of the queries along their `axis`."""
        by_key = {"key": 0, "value": 0}
        if moves_keys:
            by_key = {"key": key.layout.strides[axis], "value": value.layout.strides[axis]}
        return {"length": length, **by_key, **{name: rows * each[axis] for name, each in strides.items()}}

    blocks = _blocks(isa, machine, batch * key_heads, group * queries, keys, depth + width)
    band_rows = smaller(blocks.m, BAND_ROWS)
    has_many_bands = blocks.m > BAND_ROWS
    value_stride, sums_stride = value.layout.strides[2], F32.size * round_up(width, isa.lanes)
    copies_values = (width % isa.lanes != 0) | (has_many_bands & (value_stride != sums_stride))
    packed_keys = where(has_many_bands, keys, smaller(keys, panel_columns(isa)))
    scores_stride = row_stride(F32.size * round_up(keys, LANES))
    job = AttentionJob(
        grid=blocks.grid(AttentionAxis, [moves(1, key_heads, rows=group), moves(0, batch)]),
        heads=AttentionAxis(**moves(1, group, moves_keys=False)),
        queries=AttentionAxis(**moves(2, queries, moves_keys=False)),
        query=query.start,
        key=Matrix(
            data=key.start,
            row_stride=key.layout.column_stride,
            column_stride=key.layout.strides[2],
            copy=Code(copier, isa),
        ),
        value=value.start,
        value_stride=value_stride,
        scale=scale.start,
        bias=by_row["bias"].start,
        has_bias=bias is not None,
        starts=starts.start,
        ends=ends.start,
        out=out.start,
        keys=keys,
        depth=depth,
        width=width,
        zeroed=int(zeroed),
        keeps_keys=has_many_bands,
        copies_values=copies_values,
        packed_keys=Scratch(F32.size * depth * round_up(packed_keys, isa.lanes)),
        copied_values=Scratch(where(copies_values, keys * sums_stride, 0)),
        scores_stride=scores_stride,
        rows=Scratch(band_rows * BandRow.size),
        band_queries=Scratch(band_rows * F32.size * depth),
        scores=Scratch(band_rows * scores_stride),
        sums=Scratch(band_rows * sums_stride),
    )
    return [Dispatch(Code(attention, isa), AttentionTask, job, blocks.tasks, blocks.threads, blocks.cycles)]
