"""Runs a model of any format, leg by leg, and keeps its plans: in memory, and in the kernel cache.

A *task* is what is left of a run. It is any plain, hashable value, and only its format knows what it means. The format
translates as much of a task as it can into a *segment*: a graph, and a *route* that says what goes in and out, which
nodes then run in NumPy, and which task comes next. A route with a plan for that graph is a *leg*. It is plain data, so
a process that finds it in the cache translates nothing.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

import numpy as np

from lowp import _store
from lowp._cache import Cache
from lowp._cpu import models as cpu
from lowp._float_mode import in_default_float_mode
from lowp._graph.model import MAX_PLANS, Model, Step, as_plans_take
from lowp._graph.tensor import Source

MAX_REQUESTS = 16  # lists of outputs
MAX_SEGMENTS = 8  # translations of one task: for other ranks, or values that shape the graph
NATURAL, NEGATIVE = "natural", "negative"  # kinds of numbers that are left open

Arrays = dict[str, Any]


class Request(NamedTuple):
    """The task with which a run starts."""

    wanted: tuple[str, ...]
    overridden: frozenset[str] = frozenset()  # inputs that have defaults, and are fed


class Route(NamedTuple):
    """What a runner must know of a segment, other than its graph. Arrays go by name, and nodes by number."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    needs: frozenset[str]  # all the arrays that must be there, for this leg or a later one
    numbers: tuple[tuple[str, tuple[int | str, ...]], ...] = ()  # inputs' elements: each is fixed, or has a kind
    pinned: Mapping[str, np.ndarray] = {}  # it is right only for these values
    constants: Mapping[str, Any] = {}  # that NumPy nodes or later legs read, or that are wanted
    in_numpy: tuple[int, ...] = ()  # the nodes that run after the graph
    rest: Hashable = None  # the next task, if there is one
    waiting: tuple[int, ...] = ()  # the nodes with which the rest starts
    kept: tuple[str, ...] = ()  # the arrays that the rest needs
    state: Mapping[str, np.ndarray] = {}  # the graph's last inputs and outputs, with their first values

    def arguments(self, arrays: Arrays) -> list[Any] | None:
        """The arguments for its plan, or None if some array is missing or is not one that it was made for."""
        if not self.needs <= arrays.keys():
            return None
        arguments = [arrays[name] for name in self.inputs]
        for name, value in self.pinned.items():
            found = arrays[name]
            if found is not value and not (_is_like(found, value) and found.tobytes() == value.tobytes()):
                return None
        for name, pattern in self.numbers:
            if not isinstance(found := arrays[name], np.ndarray) or found.size != len(pattern):
                return None
            for number, fixed in zip(found.ravel().tolist(), pattern, strict=True):
                if isinstance(fixed, str):
                    arguments.append(mirrored(number) if fixed == NEGATIVE else number)
                elif number != fixed:
                    return None
        return arguments


def mirrored(number: int) -> int:
    """Maps -2, -3... to 0, 1... and back, so that a symbol, which cannot be negative, can stand for them.

    -1 is left out and stays fixed, since operators such as Reshape give it a meaning of its own.
    """
    return -2 - number


def _is_like(found: Any, value: np.ndarray) -> bool:
    return isinstance(found, np.ndarray) and (found.shape, found.dtype) == (value.shape, value.dtype)


class Segment(NamedTuple):
    route: Route
    model: Model


class ModelFormat(Protocol):
    def translate(self, task: Any, arrays: Arrays) -> Segment:
        """The segment holds for `arrays`, with its own first state."""

    def run_in_numpy(self, node: int, arrays: Arrays) -> Arrays: ...

    def source(self, node: int) -> Source: ...


class Content(NamedTuple):
    """What names a model in the kernel cache."""

    digest: str
    arrays: Sequence[np.ndarray]  # its weights, which stored plans may point into


class Shortcut(NamedTuple):
    """A plan that did all of a run. `call` takes a dict of feeds, and gives what the plan's builtin does."""

    request: Request
    call: Callable[[Any], Any]
    bound: cpu.BoundPlan


_StoredLeg = tuple[Hashable, Route, cpu.ModelPlan]  # with its task


class _Stop:
    """A point between two legs: the task that is left there, and the segments and legs that are known for it."""

    __slots__ = ("__weakref__", "legs", "segments", "task")

    def __init__(self, task: Hashable) -> None:
        self.task = task
        self.segments: Cache[int, Segment] = Cache(MAX_SEGMENTS)
        self.legs: Cache[int, _Leg] = Cache(MAX_PLANS)


class _Leg:
    __slots__ = ("bound", "following", "plan", "route")

    def __init__(self, route: Route, plan: cpu.ModelPlan) -> None:
        self.route, self.plan = route, plan
        self.bound: cpu.BoundPlan | None = None
        self.following: _Stop | None = None


class Runner:
    """Threads may share it. With no `content`, nothing goes to disk. A `team` overrides the count of threads."""

    def __init__(self, format: ModelFormat, content: Content | None = None, team: cpu.Team | None = None) -> None:
        self._format = format
        self._content = content
        self._team = team
        self._requests: Cache[Request, _Stop] = Cache(MAX_REQUESTS)
        self._stops: WeakValueDictionary[Hashable, _Stop] = WeakValueDictionary()
        self._opened: Cache[None, _Opened] = Cache(1)
        self._turns: Cache[int, threading.RLock] = Cache(1)
        self.state: Arrays = {}  # the variables that have left their first values, which runs change in place
        self.whole: Shortcut | None = None  # of the last run that had one

    @in_default_float_mode
    def run(self, request: Request, feeds: Arrays, steps: list[Step] | None = None) -> list[Any]:
        """If there are `steps`, each one that runs is timed and added, and the state is left as it was."""
        stop: _Stop | None = self._requests.get(request) or self._requests.keep(request, self._stop(request))
        arrays = dict(feeds)
        fresh: set[str] = set()  # the arrays that plans have made, which nothing else holds
        new_legs: list[_StoredLeg] = []
        while stop is not None:
            leg = self._run_natively(stop, arrays, steps, new_legs)
            route = leg.route
            if stop.task == request:
                self._note_shortcut(request, leg)
            fresh.update(route.outputs)
            arrays.update(route.constants)
            self._run_in_numpy(route.in_numpy, arrays, steps)
            if route.rest is not None:
                arrays = {name: arrays[name] for name in route.kept}
                leg.following = leg.following or self._stop(route.rest)
            stop = leg.following
        if new_legs and (journal := self._open().journal):
            weights = _store.entries(x for *_, plan in new_legs for x in plan.image.constants)
            journal.append((new_legs, weights))
        return _private_results(request.wanted, arrays, fresh)

    def _run_in_numpy(self, nodes: Sequence[int], arrays: Arrays, steps: list[Step] | None) -> None:
        """Adds the nodes' outputs to `arrays`."""
        for node in nodes:
            start = time.perf_counter()
            arrays.update(self._format.run_in_numpy(node, arrays))
            if steps is not None:
                steps.append(Step((self._format.source(node),), "NumPy", time.perf_counter() - start, False))

    def _note_shortcut(self, request: Request, first_leg: _Leg) -> None:
        """If one plan did all of a run, the session can call it directly the next time."""
        is_new = self.whole is None or self.whole.bound is not first_leg.bound
        if is_new and _is_whole(request, first_leg.route) and first_leg.bound:
            self.whole = self._shortcut(request, first_leg.route, first_leg.bound)

    def count_native(self, seconds: float) -> None:
        """Is told the time that each plan took. It does nothing unless a subclass overrides it."""

    def segment(self, task: Hashable, arrays: Arrays) -> tuple[Segment, list[Any]]:
        """A segment whose guards hold for these arrays, and its arguments."""
        segments = self._stop(task).segments
        for segment in segments.newest:
            arguments = segment.route.arguments(self._with_state(segment.route, arrays))
            if arguments is not None and segment.model.accepts(*arguments):
                return segment, arguments
        segment = segments.add(self._format.translate(task, arrays))
        arguments = segment.route.arguments(self._with_state(segment.route, arrays))
        assert arguments is not None
        return segment, arguments

    def _shortcut(self, request: Request, route: Route, bound: cpu.BoundPlan) -> Shortcut | None:
        feeds = route.inputs[: len(route.inputs) - len(route.state)]
        if (call := bound.by_name(feeds, tuple(route.state), self.state)) is None:
            return None
        takes_turns = route.state and not bound.is_atomic
        return Shortcut(request, partial(_in_turn, self._turns, call) if takes_turns else call, bound)

    def source(self, node: int) -> Source:
        return self._format.source(node)

    def _stop(self, task: Hashable) -> _Stop:
        if (known := self._stops.get(task)) is not None:
            return known
        stop = _Stop(task)
        for route, plan in self._open().stored.get(task, ()):
            stop.legs.add(_Leg(route, plan))
        return self._stops.setdefault(task, stop)

    def _open(self) -> _Opened:
        return self._opened.fetch(None, partial(_Opened, self._content))

    def _with_state(self, route: Route, arrays: Arrays) -> Arrays:
        """A variable starts again if other feeds have given it another shape."""
        if not route.state:
            return arrays
        state = self.state
        return arrays | {name: state[name] if _is_like(state.get(name), x) else x for name, x in route.state.items()}

    def _run_natively(self, stop: _Stop, arrays: Arrays, steps: list[Step] | None, new_legs: list[_StoredLeg]) -> _Leg:
        """Adds the outputs of some leg to `arrays`."""
        if steps is not None:
            segment, arguments = self.segment(stop.task, arrays)
            steps += segment.model.explain(*arguments, kernel=self._open().kernel, team=self._team)
        for leg in stop.legs.newest:
            if self._try(leg, arrays, keeps_state=steps is None):
                return leg
        while True:
            segment, arguments = self.segment(stop.task, arrays)
            make = partial(segment.model.plan, arguments, self._open().kernel, in_place=len(segment.route.state))
            bound = cpu.BoundPlan.of(make, self._team)
            leg = stop.legs.add(_Leg(segment.route, bound.plan))
            leg.bound = bound
            new_legs.append((stop.task, leg.route, leg.plan))
            if self._try(leg, arrays, keeps_state=steps is None):
                return leg
            bound.check_outdated()

    def _try(self, leg: _Leg, arrays: Arrays, keeps_state: bool) -> bool:
        """Runs the leg if it holds for `arrays`, and says whether it did."""
        bound, route = leg.bound, leg.route
        if bound is None or bound.is_outdated:
            if (bound := cpu.BoundPlan.if_for_this_machine(leg.plan, self._team)) is None:
                return False
            leg.bound = bound
        if not route.state:
            start = time.perf_counter()
            has_run = _run_plan(bound, route, arrays, arrays)
            self.count_native(time.perf_counter() - start)
            return has_run
        with _turn(self._turns):
            given = self._with_state(route, arrays)
            for name, first in route.state.items():
                if given[name] is first or not keeps_state:
                    given[name] = given[name].copy()
            has_run = _run_plan(bound, route, given, arrays)
            if has_run and keeps_state:
                self.state.update({name: given[name] for name in route.state})
        return has_run


def _turn(turns: Cache[int, threading.RLock]) -> threading.RLock:
    """A lock for each process, since a forked child must not inherit one that is held."""
    return turns.fetch(os.getpid(), threading.RLock)


def _in_turn(turns: Cache[int, threading.RLock], call: Callable[..., Any], *arguments: Any) -> Any:
    with _turn(turns):
        return call(*arguments)


class _Opened:
    """What is settled by a runner's first run: the kernel, and the legs that the cache has for it."""

    def __init__(self, content: Content | None) -> None:
        self.kernel = cpu.choose_kernel(None)
        self.journal = None
        if content and content.arrays:  # a graph without weights is more likely a one-off than a model
            self.journal = cpu.Journal(("legs", content.digest, self.kernel), content.arrays)
        self.stored: dict[Hashable, list[tuple[Route, cpu.ModelPlan]]] = {}
        for legs, weights in self.journal.read() if self.journal else ():
            _store.restore(weights)
            for task, route, plan in legs:
                self.stored.setdefault(task, []).append((route, plan))


def _run_plan(bound: cpu.BoundPlan, route: Route, given: Arrays, arrays: Arrays) -> bool:
    """Reads `given`, and adds the results to `arrays`. It gives False if the plan declines."""
    if (arguments := route.arguments(given)) is None:
        return False
    results = bound.run(*arguments)
    if results is None:
        plain = list(map(as_plans_take, arguments))
        if any(mine is not theirs for mine, theirs in zip(plain, arguments, strict=True)):
            results = bound.run(*plain)
    if results is not None:
        arrays.update(zip(route.outputs, results, strict=False))  # the state has no results
    return results is not None


def _is_whole(request: Request, route: Route) -> bool:
    is_only_native = route.rest is None and not (route.in_numpy or route.pinned or route.numbers)
    return is_only_native and route.outputs == (*request.wanted, *route.state)


def _private_results(names: Sequence[str], arrays: Arrays, fresh: set[str]) -> list[Any]:
    """A fresh array is given away once. All else is copied."""
    results = []
    for name in names:
        results.append(arrays[name] if name in fresh else _private_copy(arrays[name]))
        fresh.discard(name)
    return results


def _private_copy(result: Any) -> Any:
    """`result` in C order, sharing no memory with a constant, a feed or another result."""
    if isinstance(result, list):
        return [_private_copy(item) for item in result]
    return np.array(result, order="C") if isinstance(result, np.ndarray) else result
