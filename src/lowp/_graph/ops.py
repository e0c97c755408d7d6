"""The graph's operators, as plain data. A result's shape and dtype are its tensor's, and are not repeated here."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np

from lowp._graph.sizes import Size
from lowp._spec.blocks import BlockArrays
from lowp._spec.stages import Stage
from lowp._spec.window import Window

if TYPE_CHECKING:
    from lowp._cpu import models as cpu
    from lowp._graph.tensor import Tensor

LANES = 16  # the running results of a `Reduce`: one logical vector, whatever the CPU's width


class Op:
    """An operator. `reference.py` defines each, and native code gives the same bits."""

    sized: ClassVar[tuple[str, ...]] = ()  # the fields that may hold symbolic sizes, alone or in tuples

    @property
    def sizes(self) -> list[Size]:
        found: list[Size] = []
        for name in self.sized:
            _each_size(found.append, getattr(self, name))
        return found

    def with_sizes(self, change: Callable[[Size], Size]) -> Self:
        changed = {name: _each_size(change, getattr(self, name)) for name in self.sized}
        return replace(self, **changed) if changed else self  # type: ignore[type-var]


def _each_size(function: Callable[[Size], Any], value: Any) -> Any:
    if not isinstance(value, tuple):
        return None if value is None else function(value)
    items = [_each_size(function, item) for item in value]
    return Window(*items) if isinstance(value, Window) else tuple(items)


class Native(NamedTuple):
    """An operator, prepared for a kernel. Those of equal `form` and layouts lower alike, but for their `constants`."""

    name: str
    lower: Callable[..., list[cpu.Dispatch]]  # of the machine, each operand's `Array` and `out`
    form: Hashable = None  # None if it is like no other
    constants: Sequence[cpu.Late] = ()
    overflow_message: Callable[[], str | None] = lambda: None  # once it is lowered


class Operator(Op):
    """One that is a step of its own, and says all about itself. See `operators/`."""

    def define(self, inputs: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
        """Its result in NumPy. Its own sizes are fixed by then."""
        raise NotImplementedError

    def prepare(self, kernel: cpu.Kernel, tensor: Tensor) -> Native:
        """Packs whatever it keeps."""
        raise NotImplementedError

    def contiguous_axis(self, number: int) -> int | None:
        """The axis along which native code needs this input's elements to adjoin. Otherwise it is copied first."""
        return None

    def is_quick_to_define(self, tensor: Tensor) -> bool:
        """Whether NumPy should fold it if its inputs are constant."""
        return True


@dataclass(frozen=True, eq=False)
class Input(Op):
    name: str


@dataclass(frozen=True, eq=False)
class ConstantArray(Op):
    value: np.ndarray  # with any strides, and never written to


class View(Op):
    """The elements of the one input, arranged otherwise."""


@dataclass(frozen=True, eq=False)
class Reshape(View):
    """In C order. One to the same shape only changes the coding."""


@dataclass(frozen=True, eq=False)
class Transpose(View):
    axes: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Slice(View):
    """Along each axis, element `i` is the input's `start + i * step`. A step may be negative."""

    starts: tuple[Size, ...]
    steps: tuple[int, ...]
    sized = ("starts",)


@dataclass(frozen=True, eq=False)
class Broadcast(View):
    """By NumPy's rules."""


@dataclass(frozen=True, eq=False)
class Concatenate(Op):
    axis: int


@dataclass(frozen=True, eq=False)
class Pad(Op):
    widths: tuple[tuple[Size, Size], ...]  # before and after each axis
    value: np.generic
    sized = ("widths",)


@dataclass(frozen=True, eq=False)
class Map(Op):
    """One of `primitives.PRIMITIVES`, on inputs that broadcast."""

    primitive: str


@dataclass(frozen=True, eq=False)
class Reduce(Op):
    """Keeps its axes, with size 1, and its dtype. Integer sums wrap, and "max" and "min" pass over NaN.

    Of the reduced elements in C order, the i-th joins lane `i % LANES` as `lane = combine(element, lane)`. Lanes start
    at 0, or at the far end of the dtype. Then `lanes = combine(upper half, lower half)` until one is left.
    A result of zero is never -0, so only a sum of floats depends on that order.
    """

    kind: Literal["sum", "max", "min"]
    axes: tuple[int, ...]  # ascending


@dataclass(frozen=True, eq=False)
class Pool(Op):
    """As a `Reduce` with one lane, over each window of NHWC images, row by row. Padding is passed over."""

    kind: Literal["sum", "max"]
    window: Window  # with explicit padding
    sized = ("window",)


@dataclass(frozen=True, eq=False)
class Gather(Op):
    """`np.take(data, indices, axis)`. An index below 0 or past the end is an IndexError."""

    axis: int


@dataclass(frozen=True, eq=False)
class Product(Op):
    """`lowp.matmul`. The inputs are `a`, `b`, A's zero point, and perhaps a factor.

    `a` and `b` have two axes or more. The zero point is 0-D int32. The factor is 0-D float32, and is the `row_scale` of
    a `Dequantize` stage, though it may be any float.
    """

    b_zero_point: np.ndarray  # 0-D or (N,)
    bias: np.ndarray | None
    output: Stage


@dataclass(frozen=True, eq=False)
class BlockProduct(Op):
    """`lowp.Dense` with block weights, on a float32 matrix."""

    weights: BlockArrays
    bias: np.ndarray | None


@dataclass(frozen=True, eq=False)
class Convolution(Op):
    """`lowp.conv2d`. The inputs are as a `Product`'s, and the second is constant."""

    window: Window  # with explicit padding
    groups: int
    w_zero_point: np.ndarray  # 0-D or (N,)
    bias: np.ndarray | None
    output: Stage
    sized = ("window",)


@dataclass(frozen=True, eq=False)
class MatMul(Op):
    """In float32, on two axes or more. Each result starts at 0 and takes `fma(a[k], b[k], result)` in order of k."""
