"""The loop over a program's dispatches, the worker threads, and how each dispatch's tasks are shared among them.

A hand-off costs the caller the same at any count of threads. It *opens* a dispatch by writing a new epoch to the one
`Offer`, and wakes the first worker if that sleeps. Each worker wakes two more. The caller works in seat 0 until every
task is taken, *closes* the dispatch by advancing the `Attendance`, and waits for the workers that this counts. A worker
counts itself in before it reads the `Run`, and leaves at once if the dispatch has closed. So the caller never waits for
a thread that has not started, and a late thread never sees a finished dispatch.

Each seat has its own share of the tasks. Nobody sets up their queues: tasks have *tickets* that rise from one dispatch
to the next, so a queue that holds an old ticket is known to be full.
"""

from __future__ import annotations

from lowp._cpu.isa.base import Isa
from lowp._cpu.llvm.ir import BOOL, I8, I32, I64, PTR, Function, Module, Operand, Value
from lowp._cpu.llvm.records import WORD, Integer, Signature
from lowp._cpu.program import Poll
from lowp._cpu.runtime import float_mode, timer
from lowp._cpu.runtime.records import (
    ATTENDANCE_AT,
    FORKED,
    INTERRUPTED,
    JOB_AT,
    OFFER_AT,
    QUEUE_STRIDE,
    QUEUES_AT,
    SEAT_SLOT,
    Attendance,
    Berth,
    Executable,
    Execute,
    Launch,
    Offer,
    Patch,
    Queue,
    Run,
    Seat,
    ThreadPool,
)

_EPOCH = 1 << 16  # an epoch's unit in its word, which leaves room below for a count of threads
MOST_TICKETS = 1 << 62  # calls that are interrupted can use this many up
# A worker spins for about 100 microseconds on Zen 4, offering its core to others as it goes.
_PAUSES_PER_YIELD, _YIELDS_BEFORE_SLEEP = 32, 96
_PAUSES_BEFORE_YIELDING = 256  # a model's next dispatch usually comes sooner, and a system call would delay it
_CYCLES_TO_RELEASE_GIL = 10_000


class OnRun(Signature):
    run: Run


class OnRunWithHelpers(OnRun):
    helpers: Integer


class Work(OnRun):
    seat: Integer


class Serve(Signature):
    berth: Berth


class Hire(Signature, returns=I64):
    pool: ThreadPool
    wanted: Integer


def _own_memory(run: Run, seat: Operand) -> Value:
    executable = Executable.at(run.executable)
    return run.workspace + executable.seats_at + executable.seat_bytes * seat


def _seat(run: Run, seat: Operand) -> Seat:
    return Seat.at(_own_memory(run, seat) + Queue.size)


def _pool(run: Run) -> ThreadPool:
    return ThreadPool.at(Executable.at(run.executable).pool)


def _offer(pool: ThreadPool) -> Offer:
    return Offer.at(pool.pointer + OFFER_AT)


def _attendance(pool: ThreadPool) -> Value:
    return Attendance.at(pool.pointer + ATTENDANCE_AT).address("closed")


def _queue(pool: ThreadPool, seat: Operand) -> Queue:
    return Queue.at(pool.pointer + QUEUES_AT + QUEUE_STRIDE * seat)


def _berth(pool: ThreadPool, seat: Operand) -> Berth:
    return Berth.at(_queue(pool, seat).pointer + Queue.size)


def _wake(code: Function, berth: Berth) -> None:
    asleep = berth.address("asleep")
    with code.when(asleep.atomic_load() != 0), code.when(asleep.atomic_replace(1, 0)):
        code.call("PyThread_release_lock", None, berth.alarm)


def _patches(launch: Launch) -> Value:
    return launch.pointer + Launch.size + launch.job_bytes


def pool_code(module: Module, isa: Isa, architecture: str) -> None:
    _PoolCode(module, isa, architecture)


class _PoolCode:
    """Writes the pool's functions into a module."""

    def __init__(self, module: Module, isa: Isa, architecture: str) -> None:
        self._module = module
        self._isa = isa
        self._architecture = architecture
        self._check_signals = self._define_check_signals()
        self._work = self._define_work(self._define_poll())
        run_launches = self._define_run_launches(self._define_share(self._define_join_team()))
        self._define_execute(self._define_hire(self._define_serve()), run_launches)

    def _define_check_signals(self) -> OnRun:
        """Runs Python's signal handlers on the caller if that is due, and stops the run if one raises or forks."""
        function = OnRun.define(self._module, "check_signals")
        code = function.code
        run = function.run
        seat = _seat(function.run, 0)
        now = timer.now(code, self._architecture)
        with code.when(seat.checked_at == 0):
            seat.checked_at = now
        is_early = (now >= seat.checked_at) & (now - seat.checked_at < timer.period(code, self._architecture))
        with code.when(is_early | (run.address("stop").atomic_load() != 0)):
            code.leave()
        code.call("PyEval_RestoreThread", None, run.thread_state)
        raised = code.call("PyErr_CheckSignals", I32) != 0
        run.thread_state = code.call("PyEval_SaveThread", PTR)
        seat.checked_at = timer.now(code, self._architecture)
        with code.when(raised | (_pool(run).forks != run.forks)):
            run.address("stop").atomic("xchg", raised.select(INTERRUPTED, FORKED))
        return function

    def _define_poll(self) -> Poll:
        function = Poll.define(self._module)
        code, seat = function.code, Seat.at(function.worker)
        run = Run.at(seat.run)
        with code.when(seat.checks_signals != 0):
            seat.cycles_left -= Launch.at(run.launch).cycles_per_poll
            with code.when(seat.cycles_left <= 0):
                seat.cycles_left = code.value(timer.cycles_between_looks(self._architecture))
                float_mode.restore(code, self._architecture, seat.float_mode)
                self._check_signals(run=run)
                seat.float_mode = float_mode.enter_default(code, self._architecture)
        code.leave(run.address("stop").atomic_load() != 0)
        return function

    def _copy_job(self, code: Function, run: Run, launch: Launch, memory: Value) -> Value:
        """This thread's own copy of the job, with every late value filled in."""
        job, vector = memory + JOB_AT, I8 * self._isa.vector_bytes
        with code.loop(0, launch.job_bytes, vector.size) as offset:
            (job + offset).store((launch.pointer + Launch.size + offset).load(vector))
        table, own_memory = run.workspace, memory.to(I64)
        with code.loop(0, launch.patches) as index:
            patch = Patch.at(_patches(launch), index)
            late = (patch.slot == SEAT_SLOT).select(own_memory, (table + WORD * patch.slot).load(I64))
            (job + patch.word_at).store((launch.pointer + Launch.size + patch.word_at).load(I64) + late)
        return job

    def _define_work(self, poll: Poll) -> Work:
        """Empties one seat's queue, then the others'. A thread keeps its share from call to call, and so its cache."""
        function = Work.define(self._module, "work")
        code, run = function.code, function.run
        launch, seat = Launch.at(run.launch), _seat(run, function.seat)
        job = self._copy_job(code, run, launch, _own_memory(run, function.seat))
        on_team = (Executable.at(run.executable).team != 0) & (run.threads > 1)
        checks_signals = (function.seat == 0) & (run.thread_state != 0) & ~on_team
        seat.set(poll=poll, stop=run.address("stop"), run=run.pointer)
        seat.checks_signals = checks_signals.to(I64, signed=False)
        seat.float_mode = float_mode.enter_default(code, self._architecture)

        def do(index: Value) -> None:
            launch.task(job=job, worker=seat, index=index)
            with code.when(poll(worker=seat.pointer)):
                float_mode.restore(code, self._architecture, seat.float_mode)
                code.leave()

        threads, shares_left = run.threads, run.address("shares_left")
        alone, together = code.either(threads == 1)
        with alone, code.loop(0, launch.tasks) as index:
            do(index)
        with together:
            queues = run.queues
            queue_stride = run.queue_stride
            first_ticket = run.first_ticket
            owner = code.variable(function.seat)
            with code.repeat() as stop_stealing_if:
                first, end = (first_ticket + launch.tasks * edge // threads for edge in (owner, owner + 1))
                queue = Queue.at(queues + queue_stride * owner).address("ticket")
                with code.repeat() as stop_if:
                    found = queue.atomic_load()
                    ticket = found.max(first)
                    stop_if(ticket >= end)
                    with code.when(queue.atomic_replace(found, ticket + 1)):
                        with code.when(ticket + 1 == end):
                            shares_left.atomic("add", -1)
                        do(ticket - first_ticket)
                owner.set((owner + 1 == threads).select(0, owner + 1))
                stop_stealing_if((shares_left.atomic_load() == 0) | (owner == function.seat))
        float_mode.restore(code, self._architecture, seat.float_mode)
        return function

    def _spin(self, code: Function, turn: Value) -> None:
        self._isa.pause(code)
        with code.when((turn >= _PAUSES_BEFORE_YIELDING) & (turn % _PAUSES_PER_YIELD == 0)):
            code.call("lowp_yield", None)

    def _define_serve(self) -> Serve:
        """A worker thread's whole life. It has no Python state, so it never needs the GIL."""
        function = Serve.define(self._module, "serve")
        code, berth = function.code, function.berth
        pool, seat = ThreadPool.at(berth.pool), berth.seat
        opened = _offer(pool).address("opened")
        seen = code.variable(0)
        turns = code.variable(0)
        with code.when(pool.set_affinity != 0):
            code.call(pool.set_affinity, I32, code.value(0, I32), pool.cpu_mask_bytes, pool.cpu_mask)

        def wants_this_seat(offer: Value) -> Value:
            return (offer != seen) & (seat < offer % _EPOCH)

        with code.repeat():
            offer = opened.atomic_load()
            wanted, idle = code.either(wants_this_seat(offer))
            with wanted:
                seen.set(offer)
                turns.set(0)
                self._attend(code, pool, seat, offer)
            with idle:
                self._spin(code, turns)
                turns.set(turns + 1)
                with code.when(turns == _PAUSES_PER_YIELD * _YIELDS_BEFORE_SLEEP):
                    turns.set(0)
                    berth.address("asleep").atomic("xchg", 1)
                    stays_up = code.variable(0, BOOL)
                    with code.when(wants_this_seat(opened.atomic_load())):  # its waker may have looked too soon
                        stays_up.set(berth.address("asleep").atomic_replace(1, 0))
                    with code.when(~stays_up):
                        code.call("PyThread_acquire_lock", I32, berth.alarm, code.value(1, I32))
        return function

    def _attend(self, code: Function, pool: ThreadPool, seat: Value, offer: Value) -> None:
        """A worker's part in one dispatch. It wakes others even if it is late, to be ready for the next."""
        with code.loop(2 * seat, (2 * seat + 2).min(offer % _EPOCH)) as other:
            _wake(code, _berth(pool, other))
        closed = _attendance(pool).atomic("add", 1)
        with code.when((closed & -_EPOCH) + _EPOCH == offer & -_EPOCH):
            self._work(run=Run.at(_offer(pool).run), seat=seat)
        _attendance(pool).atomic("add", -1)

    def _define_hire(self, serve: Serve) -> Hire:
        """Takes the pool, starting threads as needed, and gives how many will help: none if another caller has it."""
        function = Hire.define(self._module, "hire")
        code, pool = function.code, function.pool
        with code.when(~pool.address("busy").atomic_replace(0, 1)):
            code.leave(0)
        with code.repeat() as stop_if:
            stop_if(pool.started >= function.wanted)
            berth = _berth(pool, pool.started + 1)
            alarm = code.call("PyThread_allocate_lock", PTR)
            stop_if(alarm == 0)
            code.call("PyThread_acquire_lock", I32, alarm, code.value(1, I32))
            berth.set(asleep=0, alarm=alarm, seat=pool.started + 1, pool=pool.pointer)
            _queue(pool, berth.seat).set(ticket=0)
            # An unsigned long, whose low 32 bits are all ones only on failure.
            with code.when(code.call("PyThread_start_new_thread", I32, serve.code, berth.pointer) == -1):
                code.call("PyThread_free_lock", None, alarm)
                stop_if(code.value(1, BOOL))
            pool.started += 1
        with code.when(pool.started == 0):
            pool.address("busy").atomic("xchg", 0)
        code.leave(pool.started.min(function.wanted))
        return function

    def _define_join_team(self) -> OnRun:
        function = OnRun.define(self._module, "join_team")
        seat = function.run.address("seats_taken").atomic("add", 1)
        with function.code.when(seat < function.run.threads):
            self._work(run=function.run, seat=seat)
        return function

    def _define_share(self, join_team: OnRun) -> OnRunWithHelpers:
        """Runs all of one dispatch's tasks."""
        function = OnRunWithHelpers.define(self._module, "share")
        code, run = function.code, function.run
        launch = Launch.at(run.launch)
        executable = Executable.at(run.executable)
        pool = _pool(run)
        threads = (executable.team != 0).select(launch.threads, launch.threads.min(function.helpers + 1))
        run.set(threads=threads, shares_left=threads)
        with code.when(threads == 1):
            self._work(run=run, seat=0)
            code.leave()
        with code.when(executable.team != 0):
            # Many callers may each have a team, so its queues are in the workspace, which holds anything at first.
            run.set(queues=_own_memory(run, 0), queue_stride=executable.seat_bytes, first_ticket=0, seats_taken=0)
            with code.loop(0, threads) as seat:
                Queue.at(_own_memory(run, seat)).set(ticket=0)
            # Asking for the team's own size (0) keeps its threads alive; a smaller team would end the rest.
            code.call(executable.team, None, join_team.code, run.pointer, code.value(0, I32), code.value(0, I32))
            code.leave()
        self._open(code, run, pool)
        self._work(run=run, seat=0)
        self._close(code, run, pool)
        return function

    def _open(self, code: Function, run: Run, pool: ThreadPool) -> None:
        with code.when(pool.tickets > MOST_TICKETS):
            pool.set(tickets=0)
            with code.loop(0, pool.started + 1) as seat:
                _queue(pool, seat).set(ticket=0)
        run.set(queues=_queue(pool, 0).pointer, queue_stride=QUEUE_STRIDE, first_ticket=pool.tickets)
        pool.tickets += Launch.at(run.launch).tasks
        offer = _offer(pool)
        offer.run = run.pointer
        offer.address("opened").atomic("xchg", (offer.opened & -_EPOCH) + _EPOCH + run.threads)
        _wake(code, _berth(pool, 1))

    def _close(self, code: Function, run: Run, pool: ThreadPool) -> None:
        """In a child that a signal handler forked, no worker is left to wait for, and the pool has begun again."""
        with code.when(pool.forks == run.forks):
            _attendance(pool).atomic("add", _EPOCH)
        turns = code.variable(0)
        with code.repeat() as stop_if:
            stop_if((_attendance(pool).atomic_load() % _EPOCH == 0) | (pool.forks != run.forks))
            self._spin(code, turns)
            turns.set(turns + 1)
            with code.when(turns % _PAUSES_BEFORE_YIELDING == 0):
                self._check_signals(run=run)

    def _define_run_launches(self, share: OnRunWithHelpers) -> OnRunWithHelpers:
        """Runs each dispatch in turn with the `helpers` that `hire` gave, and frees the pool."""
        function = OnRunWithHelpers.define(self._module, "run_launches")
        code, run = function.code, function.run
        executable, pool = Executable.at(run.executable), _pool(run)
        run.launch = executable.pointer + Executable.size
        _seat(run, 0).set(cycles_left=timer.cycles_between_looks(self._architecture), checked_at=0)
        run.set(launches_begun=0)
        with code.repeat() as stop_if:
            stop_if((run.launches_begun == executable.launches) | (run.address("stop").atomic_load() != 0))
            run.launches_begun += 1
            share(run=run, helpers=function.helpers)
            launch = Launch.at(run.launch)
            run.launch = Patch.at(_patches(launch), launch.patches).pointer
        with code.when((function.helpers > 0) & (pool.forks == run.forks)):
            pool.address("busy").atomic("xchg", 0)
        return function

    def _define_execute(self, hire: Hire, run_launches: OnRunWithHelpers) -> None:
        function = Execute.define(self._module)
        code, run = function.code, Run.at(function.run)
        executable, pool = Executable.at(run.executable), _pool(run)
        releases_gil = (executable.threads > 1) | (executable.cycles > _CYCLES_TO_RELEASE_GIL)
        with code.repeat() as stop_if:  # again only in a child that a signal handler forked, whose workers are gone
            run.set(stop=0, thread_state=0, forks=pool.forks)
            helpers = code.variable(0)
            with code.when((executable.threads > 1) & (executable.team == 0)):
                helpers.set(hire(pool=pool, wanted=executable.threads - 1))
            with code.when(releases_gil):
                run.thread_state = code.call("PyEval_SaveThread", PTR)
            run_launches(run=run, helpers=helpers)
            with code.when(releases_gil):
                code.call("PyEval_RestoreThread", None, run.thread_state)
            stop_if(run.stop != FORKED)
