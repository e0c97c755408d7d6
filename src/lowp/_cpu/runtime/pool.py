"""The loop over a program's dispatches, the worker threads, and how each dispatch's tasks are shared among them.

A caller offers a dispatch through each worker's mailbox, works in seat 0, then takes back any offer that was not yet
accepted. So it never waits for a thread that has not started, and a late thread never sees a finished dispatch.

    SLEEPING --caller--> OFFERED --worker--> RUNNING --worker--> IDLE --worker--> SLEEPING
        IDLE --caller--> OFFERED --caller--> IDLE
"""

from __future__ import annotations

from lowp._cpu.isa.base import Isa
from lowp._cpu.llvm.ir import BOOL, I8, I32, I64, PTR, Function, Module, Operand, Value
from lowp._cpu.llvm.records import WORD, Integer, Signature
from lowp._cpu.program import Poll
from lowp._cpu.runtime import float_mode
from lowp._cpu.runtime.records import (
    FORKED,
    INTERRUPTED,
    JOB_AT,
    SEAT_SLOT,
    Executable,
    Execute,
    Launch,
    Mailbox,
    Patch,
    Pool,
    Queue,
    Run,
    Seat,
)

_IDLE, _SLEEPING, _OFFERED, _RUNNING = range(4)
# A worker spins for about 100 microseconds on Zen 4, offering its core to others as it goes.
_PAUSES_PER_YIELD, _YIELDS_BEFORE_SLEEP = 32, 96
_PAUSES_BEFORE_YIELDING = 256  # a model's next dispatch usually comes sooner, and a system call would delay it
_YIELDS_PER_SIGNAL_CHECK = 8192
_CYCLES_PER_SIGNAL_CHECK = 30_000_000
_CYCLES_TO_RELEASE_GIL = 10_000


class OnRun(Signature):
    run: Run


class OnRunWithHelpers(OnRun):
    helpers: Integer


class Work(OnRun):
    seat: Integer


class Serve(Signature):
    mailbox: Mailbox


class Hire(Signature, returns=I64):
    pool: Pool
    wanted: Integer


def _queue(run: Run, seat: Operand) -> Queue:
    executable = Executable.at(run.executable)
    return Queue.at(run.workspace + executable.seats_at + executable.seat_bytes * seat)


def _seat(run: Run, seat: Operand) -> Seat:
    return Seat.at(_queue(run, seat).pointer + Queue.size)


def _pool(run: Run) -> Pool:
    return Pool.at(Executable.at(run.executable).pool)


def _mailbox(pool: Pool, index: Value) -> Mailbox:
    return Mailbox.at(pool.pointer + Pool.size, index)


def _patches(launch: Launch) -> Value:
    return launch.pointer + Launch.size + launch.job_bytes


def pool_code(module: Module, isa: Isa, architecture: str) -> None:
    _PoolCode(module, isa, architecture)


class _PoolCode:
    """Writes the pool's functions into a module."""

    def __init__(self, module: Module, isa: Isa, architecture: str) -> None:
        self._module, self._isa, self._architecture = module, isa, architecture
        self._check_signals = self._define_check_signals()
        self._work = self._define_work(self._define_poll())
        run_launches = self._define_run_launches(self._define_share(self._define_join_team()))
        self._define_execute(self._define_hire(self._define_serve()), run_launches)

    def _define_check_signals(self) -> OnRun:
        """Runs Python's signal handlers on the calling thread, and stops the run if one raises or forks."""
        function = OnRun.define(self._module, "check_signals")
        code, run = function.code, function.run
        with code.when(run.address("stop").atomic_load() != 0):
            code.leave()
        code.call("PyEval_RestoreThread", None, run.thread_state)
        raised = code.call("PyErr_CheckSignals", I32) != 0
        run.thread_state = code.call("PyEval_SaveThread", PTR)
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
                seat.cycles_left = code.value(_CYCLES_PER_SIGNAL_CHECK)
                float_mode.restore(code, self._architecture, seat.float_mode)
                self._check_signals(run=run)
                seat.float_mode = float_mode.enter_default(code, self._architecture)
        code.leave(run.address("stop").atomic_load() != 0)
        return function

    def _copy_job(self, code: Function, run: Run, launch: Launch, queue: Queue) -> Value:
        """This thread's own copy of the job, with every late value filled in."""
        job, vector = queue.pointer + JOB_AT, I8 * self._isa.vector_bytes
        with code.loop(0, launch.job_bytes, vector.size) as offset:
            (job + offset).store((launch.pointer + Launch.size + offset).load(vector))
        table, own_memory = run.workspace, queue.pointer.to(I64)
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
        job = self._copy_job(code, run, launch, _queue(run, function.seat))
        on_team = (Executable.at(run.executable).team != 0) & (launch.threads > 1)
        checks_signals = (function.seat == 0) & (run.thread_state != 0) & ~on_team
        seat.set(poll=poll, stop=run.address("stop"), run=run.pointer)
        seat.checks_signals = checks_signals.to(I64, signed=False)
        seat.float_mode = float_mode.enter_default(code, self._architecture)

        def do(index: Value) -> None:
            launch.task(job=job, worker=seat, index=index)
            with code.when(poll(worker=seat.pointer)):
                float_mode.restore(code, self._architecture, seat.float_mode)
                code.leave()

        alone, together = code.either(launch.threads == 1)
        with alone, code.loop(0, launch.tasks) as index:
            do(index)
        with together, code.loop(function.seat, function.seat + launch.threads) as turn:
            queue = _queue(run, turn % launch.threads)
            with code.repeat() as stop_if:
                stop_if(queue.address("next").atomic_load() >= queue.end)
                index = queue.address("next").atomic("add", 1)
                stop_if(index >= queue.end)
                do(index)
        float_mode.restore(code, self._architecture, seat.float_mode)
        return function

    def _spin(self, code: Function, turn: Value) -> None:
        self._isa.pause(code)
        with code.when((turn >= _PAUSES_BEFORE_YIELDING) & (turn % _PAUSES_PER_YIELD == 0)):
            code.call("lowp_yield", None)

    def _define_serve(self) -> Serve:
        """A worker thread's whole life. It has no Python state, so it never needs the GIL."""
        function = Serve.define(self._module, "serve")
        code, mailbox = function.code, function.mailbox
        pool, state, turns = Pool.at(mailbox.pool), mailbox.address("state"), code.variable(0)
        with code.when(pool.set_affinity != 0):
            code.call(pool.set_affinity, I32, code.value(0, I32), pool.cpu_mask_bytes, pool.cpu_mask)
        with code.repeat():
            offered, not_offered = code.either(state.atomic_load() == _OFFERED)
            with offered:
                turns.set(0)
                with code.when(state.atomic_replace(_OFFERED, _RUNNING)):
                    self._work(run=Run.at(mailbox.run), seat=mailbox.seat)
                    state.atomic("xchg", _IDLE)
            with not_offered:
                self._spin(code, turns)
                turns.set(turns + 1)
                with code.when(turns == _PAUSES_PER_YIELD * _YIELDS_BEFORE_SLEEP):
                    turns.set(0)
                    with code.when(state.atomic_replace(_IDLE, _SLEEPING)):
                        code.call("PyThread_acquire_lock", I32, mailbox.alarm, code.value(1, I32))
        return function

    def _define_hire(self, serve: Serve) -> Hire:
        """Takes the pool, starting threads as needed, and gives how many will help: none if another caller has it."""
        function = Hire.define(self._module, "hire")
        code, pool = function.code, function.pool
        with code.when(~pool.address("busy").atomic_replace(0, 1)):
            code.leave(0)
        with code.repeat() as stop_if:
            stop_if(pool.started >= function.wanted)
            mailbox = _mailbox(pool, pool.started)
            alarm = code.call("PyThread_allocate_lock", PTR)
            stop_if(alarm == 0)
            code.call("PyThread_acquire_lock", I32, alarm, code.value(1, I32))
            mailbox.set(state=_IDLE, seat=pool.started + 1, alarm=alarm, pool=pool.pointer)
            # An unsigned long, whose low 32 bits are all ones only on failure.
            with code.when(code.call("PyThread_start_new_thread", I32, serve.code, mailbox.pointer) == -1):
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
        with function.code.when(seat < Launch.at(function.run.launch).threads):
            self._work(run=function.run, seat=seat)
        return function

    def _define_share(self, join_team: OnRun) -> OnRunWithHelpers:
        """Runs all of one dispatch's tasks."""
        function = OnRunWithHelpers.define(self._module, "share")
        code, run = function.code, function.run
        launch, pool, team = Launch.at(run.launch), _pool(run), Executable.at(run.executable).team
        with code.when(launch.threads > 1):
            with code.loop(0, launch.threads) as seat:
                first, end = (launch.tasks * edge // launch.threads for edge in (seat, seat + 1))
                _queue(run, seat).set(next=first, end=end)
            with code.when(team != 0):
                # Asking for the team's own size (0) keeps its threads alive; a smaller team would end the rest.
                run.set(seats_taken=0)
                code.call(team, None, join_team.code, run.pointer, code.value(0, I32), code.value(0, I32))
                code.leave()
        helpers = function.helpers.min(launch.threads - 1)
        with code.loop(0, helpers) as index:
            mailbox = _mailbox(pool, index)
            mailbox.run = run.pointer
            with code.when(mailbox.address("state").atomic("xchg", _OFFERED) == _SLEEPING):
                code.call("PyThread_release_lock", None, mailbox.alarm)
        self._work(run=run, seat=0)
        with code.loop(0, helpers) as index:
            self._wait_for(code, run, _mailbox(pool, index).address("state"))
        return function

    def _wait_for(self, code: Function, run: Run, state: Value) -> None:
        turns = code.variable(0)
        with code.repeat() as stop_if:
            stop_if(_pool(run).forks != run.forks)  # this is the child, where no worker is left to wait for
            with code.when(state.atomic_load() == _OFFERED):
                state.atomic_replace(_OFFERED, _IDLE)
            stop_if(state.atomic_load() != _RUNNING)
            self._spin(code, turns)
            turns.set(turns + 1)
            with code.when(turns % (_PAUSES_PER_YIELD * _YIELDS_PER_SIGNAL_CHECK) == 0):
                self._check_signals(run=run)

    def _define_run_launches(self, share: OnRunWithHelpers) -> OnRunWithHelpers:
        """Runs each dispatch in turn with the `helpers` that `hire` gave, and frees the pool."""
        function = OnRunWithHelpers.define(self._module, "run_launches")
        code, run = function.code, function.run
        executable, pool = Executable.at(run.executable), _pool(run)
        run.launch = executable.pointer + Executable.size
        _seat(run, 0).set(cycles_left=_CYCLES_PER_SIGNAL_CHECK)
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
