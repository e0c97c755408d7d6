"""The graph's one type, and its elementwise operations. A tensor never changes, and hashes by identity."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lowp._graph import ops, reference
from lowp._graph.primitives import BOOL, FLOAT16, FLOAT32, NARROW, PRIMITIVES, STORED
from lowp._graph.sizes import Shape, Symbolic, as_shape, broadcast_shapes, count, is_fixed
from lowp._spec.checks import check_dtype

# A small file must not make loading fill memory or take long. What is not folded is computed by each run.
MAX_GROWN_CONSTANT = 2**22  # elements, unless its inputs have as many
MAX_FOLDED_BYTES = 2**27  # in one translation
FOLDED_PER_STORED_BYTE = 32  # how many more bytes each byte of the model's weights allows
_ALWAYS_FOLDED_BYTES = 4096  # such as shapes, which translators must know
_MOST_FOLDED_PRODUCTS = 2**18  # of floats, which NumPy takes one by one
_MAPS = {primitive: ops.Map(primitive) for primitive in PRIMITIVES}


class Coding(NamedTuple):
    """`real = (code - zero_point) * scale`. With an `axis`, both are 1-D along it; without, they are scalars.

    Both are plain numbers that the file states, so a translator can work out integer multipliers from them.
    """

    scale: Any
    zero_point: Any
    axis: int | None = None


class Source(NamedTuple):
    """A node of the model's file."""

    name: str
    kind: str


_label: ContextVar[tuple[Source, ...]] = ContextVar("label", default=())


@contextmanager
def labelled(*sources: Source) -> Iterator[None]:
    """Tensors made inside come from these nodes."""
    token = _label.set(sources)
    try:
        yield
    finally:
        _label.reset(token)


_allowance: ContextVar[list[int] | None] = ContextVar("allowance", default=None)


@contextmanager
def folding_allowance(stored_bytes: int) -> Iterator[None]:
    """Bounds the sum of the constants that are folded inside."""
    token = _allowance.set([MAX_FOLDED_BYTES + FOLDED_PER_STORED_BYTE * stored_bytes])
    try:
        yield
    finally:
        _allowance.reset(token)


def _operator(primitive: str, *, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        return apply(primitive, other, self) if reflected else apply(primitive, self, other)

    return method


@dataclass(eq=False, repr=False, slots=True)  # freezing would make each one slow to build
class Tensor:
    """The result of `op` on `inputs`. Operators work on the stored values: only `functions` read the coding."""

    op: ops.Op
    inputs: tuple[Tensor, ...]
    shape: Shape
    dtype: np.dtype
    coding: Coding | None = None
    label: tuple[Source, ...] = ()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def value(self) -> np.ndarray | None:
        """A constant's array."""
        return self.op.value if isinstance(self.op, ops.ConstantArray) else None

    def coded(self, coding: Coding | None) -> Tensor:
        """The same values, standing for other reals."""
        return make(ops.Reshape(), [self], self.shape, self.dtype, coding)

    def cast(self, dtype: Any) -> Tensor:
        target = check_dtype("a tensor", dtype, STORED)
        if target == self.dtype:
            return self
        source = self.cast(FLOAT32) if FLOAT16 in (self.dtype, target) and target != FLOAT32 else self
        return make(ops.Map("cast"), [source], self.shape, target)

    def bit_cast(self, dtype: Any) -> Tensor:
        """Between int32 and float32."""
        allowed = PRIMITIVES["bit_cast"].dtypes
        check_dtype("bit_cast's operand", self.dtype, allowed)
        return make(ops.Map("bit_cast"), [self], self.shape, check_dtype("bit_cast's result", dtype, allowed))

    def saturate(self, dtype: Any) -> Tensor:
        """From int32 to the nearest value of a narrower dtype."""
        check_dtype("saturate's operand", self.dtype, PRIMITIVES["saturate"].dtypes)
        return make(ops.Map("saturate"), [self], self.shape, check_dtype("saturate's result", dtype, NARROW))

    def __neg__(self) -> Tensor:
        return apply("negative", self)

    def __abs__(self) -> Tensor:
        return apply("absolute", self)

    def __invert__(self) -> Tensor:
        return self ^ ~np.zeros((), self.dtype)

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no truth value while its graph is built; use select")

    def __repr__(self) -> str:
        name = self.op.primitive if isinstance(self.op, ops.Map) else type(self.op).__name__
        return f"<{name}: {self.dtype} {self.shape}>"

    __array_ufunc__ = None  # so that `array * tensor` comes here
    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __lshift__, __rlshift__ = _operator("shift_left"), _operator("shift_left", reflected=True)
    __rshift__ = _operator("shift_right")
    __rrshift__ = _operator("shift_right", reflected=True)
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lt__, __gt__ = _operator("less"), _operator("less", reflected=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", reflected=True)


def make(op: ops.Op, inputs: Iterable[Tensor], shape: Shape, dtype: np.dtype, coding: Coding | None = None) -> Tensor:
    return folded(Tensor(op, tuple(inputs), shape, dtype, coding, _label.get()))


def folded(tensor: Tensor) -> Tensor:
    """A constant if its inputs all are, unless it involves a symbol or is too costly. Or else `tensor` itself."""
    op = tensor.op
    values = []
    for source in tensor.inputs:
        if not isinstance(source.op, ops.ConstantArray):
            return tensor
        values.append(source.op.value)
    if not (values or isinstance(op, ops.Operator)) or not is_fixed((*tensor.shape, *op.sizes)):
        return tensor
    if not _is_worth_folding(tensor, values):
        return tensor
    value = reference.evaluate(tensor, values, {})
    return Tensor(ops.ConstantArray(value), (), tensor.shape, tensor.dtype, tensor.coding, tensor.label)


def _is_worth_folding(tensor: Tensor, values: list[np.ndarray]) -> bool:
    size, op = count(tensor.shape), tensor.op
    if isinstance(op, ops.MatMul) and size * values[0].shape[-1] > _MOST_FOLDED_PRODUCTS:
        return False
    if isinstance(op, ops.Operator) and not op.is_quick_to_define(tensor):
        return False
    takes_no_memory = isinstance(op, ops.Transpose | ops.Slice) or (
        isinstance(op, ops.Reshape) and values[0].flags.c_contiguous
    )
    return takes_no_memory or allows_constant(size, tensor.dtype, sum(count(x.shape) for x in set(tensor.inputs)))


def allows_constant(size: int, dtype: np.dtype, size_of_inputs: int) -> bool:
    """Whether a constant of `size` elements may be folded. Asking takes its bytes from the allowance."""
    if size * dtype.itemsize <= _ALWAYS_FOLDED_BYTES:
        return True
    if size > max(MAX_GROWN_CONSTANT, size_of_inputs):
        return False
    if (left := _allowance.get()) is not None:
        left[0] -= size * dtype.itemsize
    return left is None or left[0] >= 0


def placeholder(name: str, shape: Iterable[Any], dtype: Any, coding: Coding | None = None) -> Tensor:
    """An input of a model. Each size is an integer or a bare symbol."""
    return make(ops.Input(name), [], as_shape(shape), check_dtype(name, dtype, STORED), coding)


def constant(value: Any, dtype: Any = None, coding: Coding | None = None) -> Tensor:
    """It keeps `value` without a copy, so nothing may write to that later."""
    array = np.asarray(int(value) if isinstance(value, Symbolic) else value, dtype)
    array = array.astype(check_dtype("a constant", array.dtype, STORED), copy=False)
    return Tensor(ops.ConstantArray(array), (), array.shape, array.dtype, coding, _label.get())


def as_tensor(value: Any, dtype: Any = None) -> Tensor:
    """`value` if it is a tensor, and otherwise a constant of `dtype`."""
    return value if isinstance(value, Tensor) else constant(value, dtype)


def _alike(primitive: str, operands: Iterable[Any]) -> list[Tensor]:
    """Numbers and arrays take the dtype of the tensors beside them. Tensors are never converted."""
    operands = list(operands)
    dtypes = [x.dtype for x in operands if isinstance(x, Tensor)] or [np.asarray(operands[0]).dtype]
    if len(set(dtypes)) > 1:
        raise TypeError(f"the operands of {primitive} must have one dtype, not {' and '.join(map(str, dtypes))}")
    check_dtype(f"the operands of {primitive}", dtypes[0], PRIMITIVES[primitive].dtypes)
    return [as_tensor(x, dtypes[0]) for x in operands]


def apply(primitive: str, *operands: Any) -> Tensor:
    """One of `PRIMITIVES`, other than `select` and the casts. The result has no coding."""
    inputs = _alike(primitive, operands)
    dtype = BOOL if PRIMITIVES[primitive].compares else inputs[0].dtype
    return make(_MAPS[primitive], inputs, broadcast_shapes(*[x.shape for x in inputs]), dtype)


def select(condition: Tensor, if_true: Any, if_false: Any) -> Tensor:
    check_dtype("a condition", condition.dtype, [BOOL])
    inputs = [condition, *_alike("select", [if_true, if_false])]
    return make(ops.Map("select"), inputs, broadcast_shapes(*(x.shape for x in inputs)), inputs[1].dtype)


def fma(a: Any, b: Any, c: Any) -> Tensor:
    return apply("fma", a, b, c)


def minimum(a: Any, b: Any) -> Tensor:
    """`b` if either is NaN."""
    return apply("minimum", a, b)


def maximum(a: Any, b: Any) -> Tensor:
    """`b` if either is NaN."""
    return apply("maximum", a, b)


def clip(x: Tensor, low: Any, high: Any) -> Tensor:
    """NaN stays NaN."""
    return minimum(high, maximum(low, x))
