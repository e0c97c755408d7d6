"""What an ONNX tensor is while its model is translated, and how a translator gets the form that it needs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lowp._graph import build, ops, reference
from lowp._graph.functions import round_to_codes, size_as_tensor
from lowp._graph.operators.count import Count
from lowp._graph.primitives import DTYPES, FLOAT32, INT32, INT64
from lowp._graph.runner import mirrored
from lowp._graph.sizes import Shape, Size, Trace, count, form, is_fixed, traced
from lowp._graph.tensor import Source, Tensor, constant, labelled

MOST_NUMBERS = 64  # in an array whose elements are each a size

Value: TypeAlias = "np.ndarray | Tensor | Deferred"  # an array is a constant


class NoGraphForm(Exception):
    """This use of an operator, with these dtypes and attributes, must run in NumPy."""


class NotYetKnown(Exception):
    """A translator needs a value that the graph computes, so it must wait until that part has run."""


class Encoding(NamedTuple):
    """`real = (code - zero_point) * scale`. Both are 0-D, or are constants that broadcast along `axis`.

    Unlike those of a tensor's `Coding`, they are tensors: in ONNX a run may compute them, and each node has its own.
    """

    scale: Tensor
    zero_point: Tensor  # of the codes' dtype
    axis: int | None = None

    @property
    def dtype(self) -> np.dtype:
        return self.zero_point.dtype

    def is_same(self, other: Encoding) -> bool:
        pairs = (self.scale, other.scale), (self.zero_point, other.zero_point)
        return self.dtype == other.dtype and all(
            a is b or (a.value is not None and b.value is not None and np.array_equal(a.value, b.value))
            for a, b in pairs
        )

    def quantize(self, real: Tensor) -> Tensor:
        return self.round(real / self.scale)

    def round(self, steps: Tensor, clamp: tuple[int, int] | None = None) -> Tensor:
        """The codes nearest to `steps`, which are real values already divided by the scale."""
        return round_to_codes(steps, self.zero_point, self.dtype, clamp)


@dataclass(eq=False)
class Deferred(ABC):
    """A result that is built only if it is read as a tensor, since its reader may have a better use for its parts."""

    label: tuple[Source, ...] = field(default=(), kw_only=True)

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @abstractmethod
    def build(self) -> Tensor: ...

    @property
    def dtype(self) -> np.dtype:
        return FLOAT32

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @cached_property
    def tensor(self) -> Tensor:
        if not self.label:  # still inside the translator that made it
            return self.build()
        with labelled(*self.label):
            return self.build()

    def quantized(self, output: Encoding) -> Tensor:
        return output.quantize(self.tensor)


class Light(Deferred):
    """A deferred result that stays so even if it has several readers, since it holds no work that they would repeat."""


@dataclass(eq=False)
class SizeArray(Light):
    """A few integers, some of them symbolic: a shape, or what is computed from one."""

    entries: np.ndarray  # of objects
    integer: np.dtype

    @property
    def shape(self) -> Shape:
        return self.entries.shape

    @property
    def dtype(self) -> np.dtype:
        return self.integer

    def build(self) -> Tensor:
        parts = [build.reshape(size_as_tensor(size, self.integer), [1]) for size in self.entries.flat]
        return build.reshape(build.concatenate(parts, 0), self.shape)


def from_sizes(entries: Any, dtype: Any = np.int64) -> Value:
    array = np.array(entries, object)
    if dtype == INT32:
        array = np.array([_as_int32(size) for size in array.flat], object).reshape(array.shape)
    return array.astype(dtype) if is_fixed(array.flat) else SizeArray(array, np.dtype(dtype))


def _as_int32(size: Size) -> Size:
    return size if (size >= -(2**31)) & (size < 2**31) else (size + 2**31) % 2**32 - 2**31


def are_within(limit: int, *values: Value) -> bool:
    """Whether these sizes are all so small, either side of 0."""
    return all((size >= -limit) & (size <= limit) for value in values for size in entries(value).flat)


def are_sizes(*values: Value) -> bool:
    """Whether an operator on these is arithmetic on shapes."""
    are_few = all(isinstance(x, SizeArray | np.ndarray) and count(x.shape) <= MOST_NUMBERS for x in values)
    return are_few and any(isinstance(x, SizeArray) for x in values)


def entries(value: Value) -> np.ndarray:
    """Integers that are known or symbolic, as an array of objects. Those of an input become new symbols."""
    if isinstance(value, SizeArray):
        return value.entries
    if isinstance(value, np.ndarray) or value.dtype not in (INT32, INT64) or traced(count(value.shape)) > MOST_NUMBERS:
        return known(value).astype(object)
    steps = _moves_behind(tensor(value))
    if steps is None or any(traced(count(step.shape)) > MOST_NUMBERS for step in steps):
        if _depends_on_a_run(tensor(value)):
            raise NotYetKnown
        return known(value).astype(object)
    found: dict[Tensor, np.ndarray] = {}
    for step in steps:
        shape = tuple(map(int, step.shape))
        if isinstance(step.op, ops.Input):
            found[step] = _as_symbols(step)
        elif isinstance(step.op, Count):
            found[step] = np.array([step.op.start + index for index in range(shape[0])], object)
        else:
            moved = reference.define(step.op.with_sizes(int), [found[x] for x in step.inputs], shape, step.dtype)
            found[step] = np.asarray(moved).astype(object)
    return found[steps[-1]]


def _moves_behind(x: Tensor) -> list[Tensor] | None:
    """All that `x` comes from, in order, if that only moves elements."""
    seen, stack = set[Tensor](), [x]
    while stack:
        step = stack.pop()
        if not isinstance(step.op, ops.Input | ops.ConstantArray | Count | ops.View | ops.Concatenate):
            return None
        stack += [source for source in step.inputs if source not in seen]
        seen.update(step.inputs)
    return reference.ordered([x])


def _depends_on_a_run(x: Tensor, but_for_sizes: bool = False) -> bool:
    """Whether `x` comes from an input, or from a symbolic size unless `but_for_sizes`."""
    seen, stack = set[Tensor](), [x]
    while stack:
        step = stack.pop()
        if isinstance(step.op, ops.Input) or not (but_for_sizes or is_fixed((*step.shape, *step.op.sizes))):
            return True
        stack += [source for source in step.inputs if source not in seen]
        seen.update(step.inputs)
    return False


def as_symbol(trace: Trace, name: str, value: int) -> Size:
    """Equal values of one name share a symbol. One that no symbol can stand for, such as a reshape's -1, is fixed."""
    if trace.takes(mirrored(value)):
        return mirrored(as_symbol(trace, f"{name}\0mirrored", mirrored(value)))
    if not trace.takes(value):
        return value
    return trace.symbol(name if trace.first.symbols.get(name, value) == value else f"{name}={value}", value)


def _as_symbols(source: Tensor) -> np.ndarray:
    scope = _scope.get()
    if source not in scope.numbers:
        values, trace = scope.fed[source], scope.trace
        named = ((f"number {len(scope.numbers)}.{place}", value) for place, value in enumerate(values.ravel().tolist()))
        sizes = [as_symbol(trace, name, value) for name, value in named]
        scope.numbers[source] = np.array(sizes, object).reshape(values.shape)
    return scope.numbers[source]


def sizes(value: Value) -> list[Size]:
    return list(entries(value).flat)


def integers(value: Value) -> list[int]:
    return known(value).ravel().tolist()


def tensor(value: Value) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Deferred):
        return value.tensor
    if not isinstance(value, np.ndarray) or value.dtype not in DTYPES:
        raise NoGraphForm
    return constant(value)


def real(value: Value) -> Tensor:
    if value.dtype != FLOAT32:
        raise NoGraphForm
    return tensor(value)


@dataclass
class Scope:
    """What the translators of one graph share."""

    trace: Trace = field(default_factory=Trace)
    fed: dict[Tensor, np.ndarray] = field(default_factory=dict)  # the inputs' values in the run that is traced
    pinned: dict[Tensor, np.ndarray] = field(default_factory=dict)  # the graph holds only for these values
    numbers: dict[Tensor, np.ndarray] = field(default_factory=dict)  # the inputs whose elements are sizes
    results: dict[Any, Any] = field(default_factory=dict)

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = _scope.set(self)
        try:
            yield
        finally:
            _scope.reset(token)


_scope: ContextVar[Scope] = ContextVar("scope")


def shared(function: Callable[..., Any], *operands: Any) -> Any:
    """`function(*operands)`, built once however many nodes ask for it."""
    results, key = _scope.get().results, (function, *map(_identity, operands))
    if key not in results:
        results[key] = function(*operands), operands  # kept, so that no other array gets the same id
    return results[key][0]


def _identity(operand: Any) -> Any:
    if isinstance(operand, Tensor) and operand.value is not None and operand.value.size == 1:
        return operand.shape, operand.dtype, operand.value.tobytes()
    return ("array", id(operand)) if isinstance(operand, np.ndarray) else form([operand])


def known(value: Value) -> np.ndarray:
    """The array itself. The graph then holds only for the feeds and sizes that it came from."""
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, SizeArray):
        return np.array([int(size) for size in value.entries.flat], value.dtype).reshape(value.entries.shape)
    result = tensor(value)
    if result.value is not None:
        return result.value
    if _moves_behind(result) is None and _depends_on_a_run(result, but_for_sizes=True):
        raise NotYetKnown
    scope = _scope.get()
    for step in reference.ordered([result]):
        if isinstance(step.op, ops.Input) and step not in scope.pinned:
            scope.pinned[step] = scope.fed[step].copy()
        for size in (*step.shape, *step.op.sizes):
            int(size)  # pins it
    return reference.run([result], scope.pinned, scope.trace.first.symbols)[0]
