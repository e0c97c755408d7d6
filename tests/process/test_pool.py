"""The pool's hand-off, with far more threads than cores, on tasks that only note who ran them."""

import ctypes
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from child import in_child
from hypothesis import given, settings
from hypothesis import strategies as st
from roll_calls import MOST_TASKS, roll_call
from workload import is_asleep, multiplies_correctly, thread_ids, use_threads

from lowp._cpu.runtime import pool, threads
from lowp._cpu.runtime.records import ThreadPool


def assert_each_ran_once_and_in_turn(launches, notes):
    earlier = 0
    for (tasks, most_threads), (runs, seats, turns) in zip(launches, notes.transpose(0, 2, 1), strict=True):
        assert runs.tolist() == [1] * tasks + [0] * (MOST_TASKS - tasks)
        assert len(set(seats[:tasks])) <= most_threads
        assert sorted(turns[:tasks]) == [*range(earlier, earlier + tasks)]
        earlier += tasks


def assert_all_attend(count):
    """No task ends until all have begun, so a worker that is never woken hangs the test."""
    _, seats, _ = roll_call([(count, count)], quorum=count)()[0, :count].T
    assert (np.diff(seats) > 0).all(), "each thread starts with its own share"


LAUNCH = st.integers(1, MOST_TASKS).flatmap(lambda tasks: st.tuples(st.just(tasks), st.integers(1, min(tasks, 64))))


@in_child
def test_each_task_runs_once_and_after_all_of_the_dispatch_before():
    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(st.lists(LAUNCH, min_size=1, max_size=20))
    def check(launches):
        call = roll_call(launches)
        for _ in range(5):
            assert_each_ran_once_and_in_turn(launches, call())

    check()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@in_child
def test_sleepers_all_wake_and_each_takes_its_own_share():
    assert_all_attend(1)
    others = thread_ids()
    for count in 200, 2, 3, 64, 7, 200:
        assert_all_attend(count)
        while not all(map(is_asleep, thread_ids() - others)):
            time.sleep(0.01)


@in_child
def test_no_worker_is_lost_as_it_falls_asleep():
    rng = np.random.default_rng(0)
    calls = [roll_call([(count, count)], quorum=count) for count in (2, 3, 9)]
    for turn in range(300):
        time.sleep(rng.uniform(0, 0.0005))
        assert calls[turn % 3]()[0, :, 0].sum() == (2, 3, 9)[turn % 3]


@in_child
def test_callers_compete_for_the_pool():
    launches, start = [(97, 40), (3, 2), (64, 64), (1, 1)] * 5, threading.Barrier(4)
    call = roll_call(launches)

    def work(_):
        start.wait()
        for _ in range(30):
            assert_each_ran_once_and_in_turn(launches, call())

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(work, range(4)))


@in_child
def test_tickets_begin_again_before_they_overflow():
    launches = [(100, 9), (30, 30), (50, 4)] * 3
    tickets = ctypes.c_int64.from_address(threads.POOL + ThreadPool.offset("tickets"))
    tickets.value = pool.MOST_TICKETS - 200
    assert_each_ran_once_and_in_turn(launches, roll_call(launches)())
    assert tickets.value < 1000


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@in_child
def test_a_child_starts_its_own_64_threads():
    use_threads(64)
    assert multiplies_correctly()
    if (child := os.fork()) == 0:
        try:
            assert_all_attend(64)
            os._exit(not multiplies_correctly())
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert_all_attend(64)
