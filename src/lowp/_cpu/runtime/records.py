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


class ThreadPool(Record, mutable=True, padded_to=_APART):
    """What the workers and their callers share. A process has one."""

    execute: Execute
    busy: Integer
    started: Integer
    spare_workspace: Pointer
    settings: Integer  # counts changes that outdate plans
    forks: Integer
    set_affinity: Pointer  # sched_setaffinity, or null if a new worker keeps the CPUs that it inherits
    cpu_mask: Pointer
    cpu_mask_bytes: Integer
    tickets: Integer  # how many tasks have been shared out


class Offer(Record, mutable=True, padded_to=_APART):
    """The work on offer. Only the caller writes it, and idle workers watch it."""

    opened: Integer  # high bits: an epoch that counts dispatches; low bits: how many threads the last one wants
    run: Pointer


class Attendance(Record, mutable=True, padded_to=_APART):
    closed: Integer  # how many dispatches have been, as an epoch; and below that, how many workers are inside one


class Queue(Record, mutable=True, padded_to=_APART):
    """How far one seat's share of a dispatch's tasks has been taken. Idle threads steal from it."""

    ticket: Integer  # of the next task. One from an earlier dispatch means that none is taken yet.


class Berth(Record, mutable=True, padded_to=_APART):
    """Where one worker sleeps."""

    asleep: Integer
    alarm: Pointer  # a lock
    seat: Integer
    pool: Pointer


# What follows the `ThreadPool`. Each seat has a `Queue` and then a `Berth`.
OFFER_AT = ThreadPool.size
ATTENDANCE_AT = OFFER_AT + Offer.size
QUEUES_AT = ATTENDANCE_AT + Attendance.size
QUEUE_STRIDE = Queue.size + Berth.size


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
    threads: Integer  # that share the launch in progress, like the rest
    queues: Pointer
    queue_stride: Integer
    first_ticket: Integer
    shares_left: Integer  # that have a task which no thread has taken
    seats_taken: Integer  # by a team's threads


class Seat(Worker, mutable=True, padded_to=_APART):
    """One thread's state. In the workspace it follows a `Queue` for a team's use, and precedes the job and scratch."""

    run: Pointer
    checks_signals: Integer
    cycles_left: Integer  # until it looks at the timer
    checked_at: Integer  # the timer's reading; 0 before the first look
    float_mode: Integer  # the thread's own, to be restored


JOB_AT = Queue.size + Seat.size
