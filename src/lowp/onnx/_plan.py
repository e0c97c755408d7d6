"""How one list of tensors is computed: segment by segment, each translated when a run first reaches it.

The shapes that a NumPy node gives are known only once it has run, so what follows it is translated then.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lowp._graph import reference
from lowp._graph.model import Model, Step
from lowp._graph.sizes import bind
from lowp.onnx._tracing import Program, Segment, Task, Tracer

MAX_SEGMENTS = 8  # translations of one task: for other ranks, image sizes or fed parameters
MAX_SHAPES = 64  # that find their segment without a check of its guards

FreeSizes = dict[tuple[str, int], tuple[str, int]]  # from a feed's name and axis to the symbol and value there


class _Choice(NamedTuple):
    segment: Segment
    following: _Translations | None


class Plan:
    def __init__(self, program: Program, task: Task, inputs: list[str]) -> None:
        self.inputs = inputs
        self._program, self._wanted = program, task.wanted
        self._first = _Translations(program, task)
        ports = [program.graph.inputs.get(name) for name in inputs]
        self._is_typed = all(port is not None and port.dtype is not None for port in ports)

    def run(self, feeds: Sequence[Any], steps: list[Step] | None = None) -> list[Any]:
        """`feeds` are in the order of `inputs`. If there are `steps`, each one that runs is timed and added."""
        shapes = tuple([feed.shape for feed in feeds]) if self._is_typed and steps is None else None
        if shapes is not None and (direct := self._first.shortcuts.get(shapes)):
            model, order = direct
            return _run_natively(model, [feeds[index] for index in order])
        arrays = dict(zip(self.inputs, feeds, strict=True))
        segment, following = self._first.choose(arrays, arrays)
        is_whole = not (following or segment.in_numpy or segment.pinned) and tuple(segment.outputs) == self._wanted
        if shapes is not None and is_whole:
            if len(self._first.shortcuts) >= MAX_SHAPES:
                self._first.shortcuts.clear()
            self._first.shortcuts[shapes] = segment.model, [self.inputs.index(name) for name in segment.inputs]
        return self._run_segments(_Choice(segment, following), arrays, steps)

    def whole_model(self, feeds: Mapping[str, Any]) -> tuple[Model, list[str]] | None:
        """The model that has been found to do all the work for such `feeds`, and the names of its inputs."""
        direct = self._is_typed and self._first.shortcuts.get(tuple([feeds[name].shape for name in self.inputs]))
        return (direct[0], [self.inputs[index] for index in direct[1]]) if direct else None

    def _run_segments(self, choice: _Choice, feeds: dict[str, Any], steps: list[Step] | None) -> list[Any]:
        arrays, fresh = dict(feeds), set()
        while True:
            segment, following = choice
            if segment.outputs:
                inputs = [arrays[name] for name in segment.inputs]
                arrays.update(zip(segment.outputs, _run_natively(segment.model, inputs), strict=True))
                fresh.update(segment.outputs)
                if steps is not None:
                    steps += segment.model.explain(*inputs)
            arrays.update(segment.constants)
            for node in segment.in_numpy:
                start = time.perf_counter()
                arrays.update(self._program.run_in_numpy(node, [arrays[name] for name in node.inputs]))
                if steps is not None:
                    steps.append(Step((node.source,), "NumPy", time.perf_counter() - start, False))
            if following is None:
                break
            arrays = {name: arrays[name] for name in (*segment.needs, *self._wanted) if name in arrays}
            choice = following.choose({name: arrays[name] for name in segment.needs}, feeds)
        results = []
        for name in self._wanted:
            results.append(arrays[name] if name in fresh else _private_copy(arrays[name]))
            fresh.discard(name)
        return results


class _Translations:
    """The segments that one task has been translated into, the most recent first."""

    def __init__(self, program: Program, task: Task) -> None:
        self._program, self._task = program, task
        self._choices: tuple[_Choice, ...] = ()
        self._first_shapes: dict[str, tuple[int, ...]] = {}
        self._varying: set[tuple[str, int]] = set()
        self._lock = threading.Lock()
        # By the feeds' shapes: a model that does all the work, and which feeds it takes.
        self.shortcuts: dict[tuple[Any, ...], tuple[Model, list[int]]] = {}

    def choose(self, arrays: Mapping[str, Any], feeds: Mapping[str, Any]) -> _Choice:
        if choice := self._find(arrays):
            return choice
        with self._lock:
            if choice := self._find(arrays):
                return choice
            free = _free_sizes(self._program, feeds)
            symbols = partial(self._symbols, arrays, free)
            segment = Tracer(self._program, self._task, arrays, symbols).segment()
            choice = _Choice(segment, _Translations(self._program, segment.rest) if segment.rest.nodes else None)
            self.shortcuts.clear()  # or they would keep an evicted model
            self._choices = (choice, *self._choices)[:MAX_SEGMENTS]
        return choice

    def _find(self, arrays: Mapping[str, Any]) -> _Choice | None:
        return next((choice for choice in self._choices if choice.segment.holds_for(arrays)), None)

    def _symbols(self, arrays: Mapping[str, Any], free: FreeSizes, name: str) -> list[Any]:
        """A feed's free sizes are symbolic. So are an inner array's that equal one of those, or have changed."""
        shape, port = arrays[name].shape, self._program.graph.inputs.get(name)
        if port is not None and port.shape is not None:
            return [free[name, axis][0] if (name, axis) in free else None for axis in range(len(shape))]
        first = self._first_shapes.setdefault(name, shape)
        symbols = []
        for axis, size in enumerate(shape):
            if first[axis : axis + 1] != (size,):
                self._varying.add((name, axis))
            # A size of 1 is usually one that broadcasts, so it is taken for a feed's only on the same axis.
            alike = [(where != axis, symbol) for (_, where), (symbol, value) in free.items() if value == size]
            elsewhere, symbol = min(alike, default=(True, None))
            if elsewhere and size == 1:
                symbol = None
            symbols.append(symbol or (f"axis {axis}={size}" if (name, axis) in self._varying else None))
        return symbols


def _free_sizes(program: Program, feeds: Mapping[str, Any]) -> FreeSizes:
    """Sizes share a symbol if they have one name and are equal."""
    free, taken = {}, dict[str, int]()
    for name, feed in feeds.items():
        port = program.graph.inputs.get(name)
        if port is None or port.shape is None or not isinstance(feed, np.ndarray):
            continue
        for axis, (declared, size) in enumerate(zip(port.shape, feed.shape, strict=False)):
            if not isinstance(declared, int):
                symbol = declared or f"axis {axis}"
                free[name, axis] = symbol if taken.setdefault(symbol, size) == size else f"{symbol}={size}", size
    return free


def _run_natively(model: Model, inputs: list[np.ndarray]) -> list[np.ndarray]:
    try:
        return model.run(*inputs)
    except (IndexError, OverflowError) as error:
        if not hasattr(error, "__notes__"):
            _blame(error, model, inputs)
        raise


def _blame(error: Exception, model: Model, inputs: list[np.ndarray]) -> None:
    """Names the nodes in which the graph's definition meets the same error."""
    values = dict(zip(model.inputs, inputs, strict=True))
    bindings = bind((source.shape for source in model.inputs), (array.shape for array in inputs)) or {}
    for tensor in reference.ordered(model.outputs):
        try:
            if tensor not in values:
                values[tensor] = reference.evaluate(tensor, [values[source] for source in tensor.inputs], bindings)
        except type(error):
            error.add_note("in " + ", ".join(f"node {name!r} ({kind})" for name, kind in tensor.label))
            return


def _private_copy(result: Any) -> Any:
    """`result` in C order, sharing no memory with a constant, a feed or another result."""
    if isinstance(result, list):
        return [_private_copy(item) for item in result]
    return np.array(result, order="C") if isinstance(result, np.ndarray) else result
