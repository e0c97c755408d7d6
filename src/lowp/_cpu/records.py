"""The memory that Python and generated code share: records of 64-bit fields, each declared once."""

from __future__ import annotations

from array import array
from typing import Any, ClassVar, Self, TypeAlias

from lowp._cpu.ir import I64, PTR, Operand, Value

Integer: TypeAlias = Value
Pointer: TypeAlias = Value


class Record:
    """In generated code, `Record(pointer).field` loads or stores. In Python, `pack` gives the bytes."""

    _fields: ClassVar[dict[str, tuple[int, Any]]]
    _constant: ClassVar[bool]
    size: ClassVar[int]
    pointer: Value

    def __init_subclass__(cls, constant: bool = False, padded_to: int = 0) -> None:
        types = {"Integer": I64, "Pointer": PTR}
        cls._fields = {name: (index, types[kind]) for index, (name, kind) in enumerate(cls.__annotations__.items())}
        cls._constant = constant
        cls.size = max(8 * len(cls._fields), padded_to)

    def __init__(self, pointer: Value) -> None:
        self.__dict__["pointer"] = pointer

    @classmethod
    def at(cls, table: Value, index: Operand) -> Self:
        return cls(table + index * cls.size)

    @classmethod
    def offset(cls, name: str) -> int:
        return 8 * cls._fields[name][0]

    @classmethod
    def pack(cls, **values: int) -> bytes:
        """The record holding `values`, and zero elsewhere."""
        words, fields = array("q", bytes(cls.size)), cls._fields
        for name, value in values.items():
            words[fields[name][0]] = value
        return words.tobytes()

    def address(self, name: str) -> Value:
        return self.pointer + self.offset(name)

    def set(self, **values: Operand) -> None:
        for name, value in values.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Value:
        return self.address(name).load(self._fields[name][1], self._constant)

    def __setattr__(self, name: str, value: Operand) -> None:
        self.address(name).store(self.pointer.code.value(value, self._fields[name][1]))


class Launch(Record, constant=True):
    """How to run a job. An `Operand` for the result and for each input follows it, then the `Job`."""

    pool: Pointer
    settings: Integer  # the pool's `settings` when this was planned
    task: Pointer  # task(job, worker, index)
    tasks: Integer
    threads: Integer
    team: Pointer  # another library's GOMP_parallel, to use in place of the pool
    scratch_bytes: Integer  # for each thread, its `Worker` included
    releases_gil: Integer
    polls_per_check: Integer  # how often the caller looks for Ctrl-C
    may_fail: Integer  # so it must not write to an array of the user's
    may_allocate: Integer  # whether the result was planned as a new array is laid out
    job_offset: Integer


class Signature(Record, constant=True):
    """What an operand must look like. Its shape and then its strides follow."""

    type_number: Integer
    axes: Integer
    first_byte: Integer  # the span that it covers, from its data pointer
    end_byte: Integer


class Pool(Record, padded_to=128):
    """One for the process. A `Mailbox` for each worker thread follows it."""

    busy: Integer
    started: Integer
    spare_workspace: Pointer
    settings: Integer  # counts changes that outdate plans
    forks: Integer
    none: Pointer
    array_type: Pointer
    overflow_error: Pointer


class Mailbox(Record, padded_to=128):
    state: Integer
    run: Pointer
    seat: Integer
    alarm: Pointer  # a lock that the thread sleeps on


class Run(Record):
    """One call in progress, on the caller's stack."""

    launch: Pointer
    job: Pointer
    out: Pointer
    a: Pointer
    b: Pointer
    workspace: Pointer
    stop: Integer
    poll: Pointer  # poll(worker): whether to stop
    thread_state: Pointer
    forks: Integer
    seats_taken: Integer


OVERFLOWED, INTERRUPTED, FORKED = 1, 2, 3  # values of Run.stop


class Queue(Record, padded_to=128):
    """One thread's share of the tasks. It has cache lines of its own, since idle threads steal from it."""

    next: Integer
    end: Integer


class Worker(Record, padded_to=128):
    """The head of one thread's scratch memory; a job's `*_at` fields are offsets from here."""

    run: Pointer
    polls_left: Integer  # 0 in any thread but the caller's
    packed_a: Integer  # which blocks are already in scratch
    packed_b: Integer
    # The terms of the block in hand, from its first row and its matrix's first column.
    row_zero: Pointer
    row_scale: Pointer
    row_totals: Pointer
    b_zero: Pointer
    first_column: Integer


class BatchAxis(Record, constant=True):
    """One axis of a batch, innermost first, and how far one step along it moves each array."""

    length: Integer
    a: Integer
    b: Integer
    out: Integer
    row_zero: Integer
    row_scale: Integer
    row_totals: Integer
    b_zero: Integer
    first_column: Integer  # in columns: the groups of a convolution


class Job(Record, constant=True):
    """All that kernels know of one call. Strides and steps are in bytes; a step of 0 repeats a scalar."""

    # Sizes and blocks
    m: Integer
    k: Integer
    n: Integer
    batch_axes: Pointer
    batch_axis_count: Integer
    block_rows: Integer
    block_columns: Integer
    row_blocks: Integer
    column_blocks: Integer
    columns_outer: Integer  # whether neighbouring tasks share columns, or else rows
    slice_depth: Integer
    slices: Integer

    # Operands. A flip is XORed into each byte to change its signedness.
    a_row_stride: Integer
    a_depth_stride: Integer
    a_flip: Integer
    a_in_place: Integer
    b_depth_stride: Integer
    b_column_stride: Integer
    b_flip: Integer
    packed_b: Pointer  # null if each task packs its own
    strip_stride: Integer
    slice_stride: Integer
    out_row_stride: Integer
    out_column_stride: Integer

    # Zero points and bias. Per-column vectors are padded, so a whole tile's worth can be loaded.
    row_zero: Pointer
    row_zero_step: Integer
    row_zero_shift: Integer  # what the flip adds to A's zero point
    b_zero: Pointer
    b_zero_step: Integer
    bias: Pointer
    bias_step: Integer
    needs_row_sums: Integer
    needs_column_sums: Integer
    row_totals: Pointer  # int64 sums that the caller supplies
    row_totals_step: Integer
    column_totals: Pointer
    column_totals_step: Integer

    # The output stage
    scale: Pointer  # or the multiplier
    scale_step: Integer
    shift: Pointer
    shift_step: Integer
    left_shift: Pointer  # null if there is none
    left_shift_step: Integer
    addend: Pointer  # IntegerScale's offset, or Dequantize's float bias
    addend_step: Integer
    row_scale: Pointer
    row_scale_step: Integer
    zero_point: Integer
    low: Integer  # the result's bounds; float32 bits for Dequantize
    high: Integer
    unsigned_flip: Integer  # 0x80 for uint8 codes, whose zero point and bounds are then 128 lower
    not_plain_int8: Integer  # whether 8-bit codes need the bounds or the flip
    scale_reaches_one: Integer  # so a scaled int32 may not fit int32
    ties_away: Integer
    lowest_sum: Integer
    highest_sum: Integer

    # A convolution's window
    height: Integer
    width: Integer
    channels: Integer  # in one group
    image_stride: Integer
    line_stride: Integer
    pixel_stride: Integer
    out_height: Integer
    out_width: Integer
    out_image_stride: Integer
    out_line_stride: Integer
    window_height: Integer
    window_width: Integer
    stride_down: Integer
    stride_across: Integer
    dilation_down: Integer
    dilation_across: Integer
    pad_top: Integer
    pad_left: Integer
    padding: Pointer  # a slice's depth of zero points
    window_rows_are_runs: Integer
    block_lines: Integer  # depthwise blocks are lines by pixels (`block_rows`) by channels (`block_columns`)
    line_blocks: Integer
    ring_stride: Integer  # see `codegen/depthwise.py`
    phases: Integer
    phase_stride: Integer
    extra_pixels: Integer  # in a phase, beyond one for each output
    bundle_bytes: Integer
    tap_offsets: Pointer  # of each column of taps, within a staged line
    channel_multiplier: Integer

    # Scratch
    tile_at: Integer
    staged_at: Integer  # rows of A as bytes
    staged_stride: Integer
    arranged_at: Integer  # the same in the instruction set's own form
    arranged_stride: Integer
    packed_b_at: Integer
    row_sums_at: Integer
    row_zero_at: Integer
    row_scale_at: Integer
    row_totals_at: Integer
    column_totals_at: Integer
    totals_at: Integer  # the block's int64 sums
    sums_at: Integer
    sums_stride: Integer
    taps_at: Integer
    results_at: Integer

    # Functions of other modules
    copy: Pointer
    read_rows: Pointer
    pack_b: Pointer
    tile: Pointer
    panel: Pointer
    narrow_tiles: Pointer  # null if they are not worth compiling
    finish: Pointer
