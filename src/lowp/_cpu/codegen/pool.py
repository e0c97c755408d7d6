"""The worker threads, and how a run's tasks are shared among them.

A caller offers its run through each worker's mailbox, works as seat 0, then takes back any offer that
was not yet accepted. So it never waits for a thread that has not started, and a late thread never
sees a finished run.

    SLEEPING --caller--> OFFERED --worker--> RUNNING --worker--> IDLE --worker--> SLEEPING
        IDLE --caller--> OFFERED --caller--> IDLE
"""

from __future__ import annotations

from typing import NamedTuple

from lowp._cpu.ir import BOOL, I32, I64, PTR, Function, Module, Operand, Value
from lowp._cpu.isa import Isa
from lowp._cpu.records import FORKED, INTERRUPTED, Launch, Mailbox, Pool, Queue, Run, Worker

_IDLE, _SLEEPING, _OFFERED, _RUNNING = range(4)
# A worker spins for about 100 microseconds on Zen 4, offering its core to others as it goes.
_PAUSES_PER_YIELD, _YIELDS_BEFORE_SLEEP = 32, 96
_YIELDS_PER_SIGNAL_CHECK = 8192


class PoolFunctions(NamedTuple):
    poll: Function
    hire: Function
    share: Function


def seat_queue(run: Run, seat: Operand) -> Queue:
    return Queue(run.workspace + Launch(run.launch).scratch_bytes * seat)


def seat_worker(run: Run, seat: Operand) -> Worker:
    return Worker(seat_queue(run, seat).pointer + Queue.size)


def _mailbox(pool: Pool, index: Value) -> Mailbox:
    return Mailbox.at(pool.pointer + Pool.size, index)


def _check_signals(module: Module) -> Function:
    """Runs Python's signal handlers on the calling thread, and stops the run if one raises or forks."""
    code = module.function("check_signals", [PTR])
    run = Run(code.arguments[0])
    with code.when(run.address("stop").atomic_load() != 0):
        code.leave()
    code.call("PyEval_RestoreThread", None, run.thread_state)
    raised = code.call("PyErr_CheckSignals", I32) != 0
    run.thread_state = code.call("PyEval_SaveThread", PTR)
    with code.when(raised | (Pool(Launch(run.launch).pool).forks != run.forks)):
        run.address("stop").atomic("xchg", raised.select(INTERRUPTED, FORKED))
    return code


def _poll(module: Module, check_signals: Function) -> Function:
    code = module.function("poll", [PTR], BOOL)
    worker = Worker(code.arguments[0])
    run = Run(worker.run)
    with code.when(worker.polls_left > 0):
        worker.polls_left -= 1
        with code.when(worker.polls_left == 0):
            worker.polls_left = Launch(run.launch).polls_per_check
            code.call(check_signals, None, run.pointer)
    code.leave(run.address("stop").atomic_load() != 0)
    return code


def _work(module: Module, poll: Function) -> Function:
    """Empties one seat's queue, then the others'. A thread keeps its share from call to call, and so its cache."""
    code = module.function("work", [PTR, I64])
    run, seat = Run(code.arguments[0]), code.arguments[1]
    launch, worker = Launch(run.launch), seat_worker(run, seat)
    worker.set(run=run.pointer, packed_a=-1, packed_b=-1)
    worker.polls_left = ((seat == 0) & (run.thread_state != 0) & (launch.team == 0)).select(launch.polls_per_check, 0)
    with code.when(launch.threads == 1):
        with code.loop(0, launch.tasks) as index:
            code.call(launch.task, None, run.job, worker.pointer, index)
            with code.when(code.call(poll, BOOL, worker.pointer)):
                code.leave()
        code.leave()
    with code.loop(seat, seat + launch.threads) as turn:
        queue = seat_queue(run, turn % launch.threads)
        with code.repeat() as stop_if:
            stop_if(queue.address("next").atomic_load() >= queue.end)
            index = queue.address("next").atomic("add", 1)
            stop_if(index >= queue.end)
            code.call(launch.task, None, run.job, worker.pointer, index)
            with code.when(code.call(poll, BOOL, worker.pointer)):
                code.leave()
    return code


def _spin(code: Function, isa: Isa, turn: Value) -> None:
    isa.pause(code)
    with code.when(turn % _PAUSES_PER_YIELD == _PAUSES_PER_YIELD - 1):
        code.call("lowp_yield", None)


def _serve(module: Module, isa: Isa, work: Function) -> Function:
    """A worker thread's whole life. It has no Python state, so it never needs the GIL."""
    code = module.function("serve", [PTR])
    mailbox = Mailbox(code.arguments[0])
    state, turns = mailbox.address("state"), code.variable(0)
    with code.repeat():
        offered, not_offered = code.either(state.atomic_load() == _OFFERED)
        with offered:
            turns.set(0)
            with code.when(state.atomic_replace(_OFFERED, _RUNNING)):
                code.call(work, None, mailbox.run, mailbox.seat)
                state.atomic("xchg", _IDLE)
        with not_offered:
            _spin(code, isa, turns)
            turns.set(turns + 1)
            with code.when(turns == _PAUSES_PER_YIELD * _YIELDS_BEFORE_SLEEP):
                turns.set(0)
                with code.when(state.atomic_replace(_IDLE, _SLEEPING)):
                    code.call("PyThread_acquire_lock", I32, mailbox.alarm, code.value(1, I32))
    return code


def _hire(module: Module, serve: Function) -> Function:
    """Takes the pool, starting threads as needed, and gives how many will help: none if another caller has it."""
    code = module.function("hire", [PTR, I64], I64)
    pool, wanted = Pool(code.arguments[0]), code.arguments[1]
    with code.when(~pool.address("busy").atomic_replace(0, 1)):
        code.leave(0)
    with code.repeat() as stop_if:
        stop_if(pool.started >= wanted)
        mailbox = _mailbox(pool, pool.started)
        alarm = code.call("PyThread_allocate_lock", PTR)
        stop_if(alarm == 0)
        code.call("PyThread_acquire_lock", I32, alarm, code.value(1, I32))
        mailbox.set(state=_IDLE, seat=pool.started + 1, alarm=alarm)
        # An unsigned long, whose low 32 bits are all ones only on failure.
        with code.when(code.call("PyThread_start_new_thread", I32, serve, mailbox.pointer) == -1):
            code.call("PyThread_free_lock", None, alarm)
            stop_if(code.value(1, BOOL))
        pool.started += 1
    with code.when(pool.started == 0):
        pool.address("busy").atomic("xchg", 0)
    code.leave(pool.started.min(wanted))
    return code


def _join_team(module: Module, work: Function) -> Function:
    code = module.function("join_team", [PTR])
    run = Run(code.arguments[0])
    seat = run.address("seats_taken").atomic("add", 1)
    with code.when(seat < Launch(run.launch).threads):
        code.call(work, None, run.pointer, seat)
    return code


def _share(module: Module, isa: Isa, work: Function, check_signals: Function) -> Function:
    """Runs all of a run's tasks with the `helpers` that `hire` gave, and frees the pool."""
    join_team = _join_team(module, work)
    code = module.function("share", [PTR, I64])
    run, helpers = Run(code.arguments[0]), code.arguments[1]
    launch = Launch(run.launch)
    pool = Pool(launch.pool)
    with code.when(launch.threads > 1):
        with code.loop(0, launch.threads) as seat:
            queue = seat_queue(run, seat)
            queue.next, queue.end = (launch.tasks * edge // launch.threads for edge in (seat, seat + 1))
        with code.when(launch.team != 0):
            # Asking for the team's own size (0) keeps its threads alive; a smaller team would end the rest.
            run.set(seats_taken=0)
            code.call(launch.team, None, join_team, run.pointer, code.value(0, I32), code.value(0, I32))
            code.leave()
    with code.loop(0, helpers) as index:
        mailbox = _mailbox(pool, index)
        mailbox.run = run.pointer
        with code.when(mailbox.address("state").atomic("xchg", _OFFERED) == _SLEEPING):
            code.call("PyThread_release_lock", None, mailbox.alarm)
    code.call(work, None, run.pointer, 0)
    with code.loop(0, helpers) as index:
        state, turns = _mailbox(pool, index).address("state"), code.variable(0)
        with code.repeat() as stop_if:
            with code.when(pool.forks != run.forks):  # this is the child, where no worker is left to wait for
                code.leave()
            with code.when(state.atomic_load() == _OFFERED):
                state.atomic_replace(_OFFERED, _IDLE)
            stop_if(state.atomic_load() != _RUNNING)
            _spin(code, isa, turns)
            turns.set(turns + 1)
            with code.when(turns % (_PAUSES_PER_YIELD * _YIELDS_PER_SIGNAL_CHECK) == 0):
                code.call(check_signals, None, run.pointer)
    with code.when(helpers > 0):
        pool.address("busy").atomic("xchg", 0)
    return code


def pool_functions(module: Module, isa: Isa) -> PoolFunctions:
    check_signals = _check_signals(module)
    poll = _poll(module, check_signals)
    work = _work(module, poll)
    return PoolFunctions(poll, _hire(module, _serve(module, isa, work)), _share(module, isa, work, check_signals))
