"""Polling from within a task, for work that cannot be cut into short tasks: one vast row, window or run."""

from __future__ import annotations

from lowp._cpu.ops.blocks import CYCLES_PER_TASK
from lowp._cpu.program import Task

_STEPS_PER_POLL = 1 << 14  # this many are brief even if each one waits for a page of memory


def is_long(cycles: int) -> bool:
    """Whether a piece of work must poll. It records a guard, so that ordinary sizes run code that never does."""
    return bool(cycles > CYCLES_PER_TASK)


class Pace:
    """Counts the steps of a task's innermost loops. Unless it `polls`, it writes no code."""

    def __init__(self, task: Task, polls: bool) -> None:
        self._task, self._steps = task, task.code.variable(0) if polls else None

    def step(self) -> None:
        """Counts one step. Every so often it polls, and the task then ends if the call has been stopped."""
        if self._steps is not None:
            self._steps.set(self._steps + 1)
            with self._task.code.when(self._steps % _STEPS_PER_POLL == 0):
                self._task.leave_if_stopped()
