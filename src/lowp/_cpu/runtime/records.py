"""What the runtime's generated code shares with Python."""

from __future__ import annotations

from lowp._cpu.llvm.records import Integer, Pointer, Record, Signature
from lowp._cpu.program import BAD_INDEX, Task, Worker

_APART = 128  # bytes between words that different threads write, since some CPUs fetch cache lines in pairs
INTERRUPTED, FORKED = BAD_INDEX + 1, BAD_INDEX + 2  # the other values of Run.stop
# Slots of a call's table of late values. The inputs follow the result.
SEAT_SLOT, ARENA_SLOT, ROWS_SLOT, RESULT_SLOT = range(4)


class Execute(Signature):
    """Runs a program, from a thread that holds the GIL. The `Run` needs only its executable and workspace."""

    run: Pointer


class Pool(Record, mutable=True, padded_to=_APART):
    """One for the process. A `Mailbox` for each worker thread follows it."""

    execute: Execute
    busy: Integer
    started: Integer
    spare_workspace: Pointer
    settings: Integer  # counts changes that outdate plans
    forks: Integer
    set_affinity: Pointer  # sched_setaffinity, or null if a new worker keeps the CPUs that it inherits
    cpu_mask: Pointer
    cpu_mask_bytes: Integer


class Mailbox(Record, mutable=True, padded_to=_APART):
    state: Integer
    run: Pointer
    seat: Integer
    alarm: Pointer  # a lock that the thread sleeps on
    pool: Pointer


class Patch(Record):
    """Adds a late value to one word of a thread's copy of a job."""

    word_at: Integer
    slot: Integer


class Launch(Record):
    """A dispatch, ready to run. Its job's bytes and then its patches follow it, and then the next launch."""

    task: Task
    tasks: Integer
    threads: Integer
    cycles_per_poll: Integer
    job_bytes: Integer  # whole cache lines
    patches: Integer


class Executable(Record):
    """A program, ready to run, whose launches follow it.

    Its workspace holds the table of late values, the arena of temporaries, and a seat for each thread.
    """

    pool: Pointer
    team: Pointer  # another library's GOMP_parallel, to use in place of the pool
    threads: Integer  # the most that any dispatch uses
    cycles: Integer  # a rough estimate
    launches: Integer
    arena_at: Integer
    seats_at: Integer
    seat_bytes: Integer
    workspace_bytes: Integer


class Run(Record, mutable=True):
    """One call in progress, on the caller's stack."""

    executable: Pointer
    launch: Pointer  # the one in progress
    workspace: Pointer
    launches_begun: Integer
    stop: Integer
    bad_index: Integer
    choices: Integer  # that the bad index had
    thread_state: Pointer  # null while the caller keeps the GIL
    forks: Integer
    seats_taken: Integer


class Queue(Record, mutable=True, padded_to=_APART):
    """One thread's share of a dispatch's tasks. Idle threads steal from it."""

    next: Integer
    end: Integer


class Seat(Worker, mutable=True, padded_to=_APART):
    """One thread's state. In the workspace it follows a `Queue`, and precedes the thread's job and scratch."""

    run: Pointer
    checks_signals: Integer
    cycles_left: Integer  # until it does
    float_mode: Integer  # the thread's own, to be restored


JOB_AT = Queue.size + Seat.size
