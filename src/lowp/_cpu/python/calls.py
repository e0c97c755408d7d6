"""The call cache. A builtin judges its own arguments, so finding the right one is trying each."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from lowp._cache import Cache
from lowp._cpu.program import Program
from lowp._cpu.python.bind import Call, bind
from lowp._cpu.runtime import threads

_MOST_CALLS = 64  # for one operation
_MOST_TAGS = 64

Lower = Callable[[np.ndarray | None], Program | None]
"""The program that writes to this `out`, or to a new array for None. It gives None if it cannot use `out`."""


def _decline(out: object, *inputs: object) -> None:
    """Stands in until there is a call."""


class Calls:
    """One operation's builtins, for the layouts that it has met. Threads may race here, at the cost of a new plan."""

    __slots__ = ("_calls", "_team", "latest")

    def __init__(self, team: threads.Team | None = None) -> None:
        self.latest: Call = _decline
        self._calls: Cache[int, Call] = Cache(_MOST_CALLS)
        self._team = team

    def repeat(self, out: object, *inputs: object) -> np.ndarray | None:
        """The result, if a builtin takes these arguments, which then need no other check."""
        for call in self._calls.newest:
            if (result := call(out, *inputs)) is not None:
                self.latest = call
                return result
        return None

    def run(self, lower: Lower, out: np.ndarray | None, *inputs: Any) -> np.ndarray:
        """The result for checked arguments. It goes through a new array if `out` is not safe to write."""
        target = None if out is None else np.asarray(out)
        result = self.repeat(target, *inputs)
        if result is None and target is not None and is_direct(target, *inputs):
            result = self._run_new(lower(target), target, *inputs)
        if result is not None:
            return result if out is None else out
        if target is not None:
            target[...] = self.run(lower, None, *inputs)
            return out  # type: ignore[return-value]
        while result is None:
            settings = threads.settings.value
            result = self._run_new(lower(None), None, *inputs)
            if result is None and settings == threads.settings.value:
                raise RuntimeError("an operand's shape or dtype was changed during the call")
        return result

    def _run_new(self, program: Program | None, out: np.ndarray | None, *inputs: Any) -> np.ndarray | None:
        if program is None or (out is not None and program.overflow_message):
            return None
        self.latest = call = self._calls.add(bind(program, self._team))
        return call(out, *inputs)


def is_direct(out: np.ndarray, *inputs: object) -> bool:
    """Whether generated code can write to `out` while it reads `inputs`."""
    return out.dtype.isnative and not any(np.may_share_memory(out, x) for x in inputs if isinstance(x, np.ndarray))


class CallsByTag(Cache[Hashable, Calls]):
    """For an operation with options. A tag holds all that its programs depend on, beyond what builtins check."""

    def __init__(self, limit: int = _MOST_TAGS) -> None:
        super().__init__(limit)

    def __missing__(self, tag: Hashable) -> Calls:
        return self.keep(tag, Calls(tag if isinstance(tag, threads.Team) else None))
