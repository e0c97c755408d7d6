"""How values cross a segment's borders: from arrays into its graph, and from its graph to later segments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from lowp._graph.primitives import INT32, INT64, STORED
from lowp._graph.runner import NATURAL, NEGATIVE, mirrored
from lowp._graph.sizes import Size, Symbolic, traced
from lowp._graph.tensor import Tensor, placeholder
from lowp.onnx._graph import Graph
from lowp.onnx._halves import Half
from lowp.onnx._translate.codes import Dequantized
from lowp.onnx._translate.values import Deferred, Encoding, NoGraphForm, Scope, SizeArray, as_symbol, from_sizes, tensor

_PARTS = ("codes", "scale", "zero point")


class CrossingForm(NamedTuple):
    """What a segment is told of a value from before it, so that it can still see through sizes and codes."""

    kind: str = "array"  # or "constant", "sizes" or "codes"
    sizes: tuple[int | str, ...] | None = None  # an array's shape or the sizes themselves: fixed, or a symbol's name
    parts: tuple[CrossingForm, ...] = ()  # of codes, which cross as three arrays
    axis: int | None = None
    is_half: bool = False  # whether the codes stand for float16

    def names(self, name: str) -> list[str]:
        """The names of the arrays that hold the value of this name."""
        return [f"{name}\0{part}" for part in _PARTS] if self.parts else [name]


def _kind(number: Size) -> int | str:
    if type(number) is not Symbolic:
        return number
    return NEGATIVE if traced(number) < 0 else NATURAL


class Crossing:
    """`forms` are those of the `arrays` that a segment may read."""

    def __init__(
        self, graph: Graph, scope: Scope, arrays: Mapping[str, Any], forms: Mapping[str, CrossingForm]
    ) -> None:
        self._graph = graph
        self._scope = scope
        self._arrays = arrays
        self._forms = forms
        self._arrived: dict[str, Any] = {}
        self._fixed: dict[str, np.ndarray] = {}
        self._symbol_names: dict[int, str] = {}
        self.inputs: dict[str, Tensor] = {}
        self.outputs: dict[str, Tensor] = {}
        self.constants: dict[str, Any] = {}

    def form_of(self, name: str) -> CrossingForm:
        return self._forms.get(name, CrossingForm())

    def is_constant(self, name: str) -> bool:
        return self.form_of(name).kind == "constant"

    def is_in_parts(self, name: str) -> bool:
        return name not in self._arrays and bool(self.form_of(name).parts)

    # Into the segment

    def arriving(self, name: str) -> Any:
        if name not in self._arrived:
            self._arrived[name] = self._receive(name, self._forms[name])
        return self._arrived[name]

    def _receive(self, name: str, form: CrossingForm) -> Any:
        if form.parts:
            codes, scale, zero_point = map(tensor, map(self._receive, form.names(name), form.parts))
            real = Dequantized(codes, Encoding(scale, zero_point, form.axis))
            return Half(real) if form.is_half else real
        array = self._arrays[name]
        if form.kind == "constant":
            self._fixed[name] = array
            return array
        if not isinstance(array, np.ndarray) or array.dtype not in STORED:
            raise NoGraphForm
        shape = array.shape if form.kind == "sizes" else map(self._size, self._pattern(name, form), array.shape)
        self.inputs[name] = source = placeholder(name, shape, array.dtype)
        self._scope.fed[source] = array
        if form.kind != "sizes":
            return source
        assert form.sizes is not None
        sizes = list(map(self._size, form.sizes, array.ravel().tolist()))
        self._scope.numbers[source] = np.array(sizes, object).reshape(array.shape)
        return from_sizes(self._scope.numbers[source], array.dtype)

    def _pattern(self, name: str, form: CrossingForm) -> list[int | str]:
        """Where nothing says which sizes vary, all do, unless the array has one element and so is likely a scalar."""
        shape, port = self._arrays[name].shape, self._graph.inputs.get(name)
        if form.sizes is not None:
            return list(form.sizes)
        if port is not None and port.shape is not None and len(port.shape) == len(shape):
            return [f"axis {axis}" if size is None else size for axis, size in enumerate(port.shape)]
        return [1 if self._arrays[name].size == 1 else f"{name}\0axis {axis}" for axis in range(len(shape))]

    def _size(self, symbol: int | str, value: int) -> Size:
        return value if isinstance(symbol, int) else as_symbol(self._scope.trace, symbol, value)

    def pinned(self) -> dict[str, np.ndarray]:
        pinned = self._scope.pinned
        return self._fixed | {name: pinned[source] for name, source in self.inputs.items() if source in pinned}

    def numbers(self) -> tuple[tuple[str, tuple[int | str, ...]], ...]:
        return tuple((name, tuple(map(_kind, sizes.flat))) for name, sizes in self._read_as_numbers())

    def symbols(self) -> list[Size]:
        """The symbols that stand for inputs' elements, in the order that `numbers` has them."""
        numbers = [size for _, sizes in self._read_as_numbers() for size in sizes.flat if type(size) is Symbolic]
        return [mirrored(size) if _kind(size) == NEGATIVE else size for size in numbers]

    def _read_as_numbers(self) -> list[tuple[str, np.ndarray]]:
        numbers = self._scope.numbers
        return [(name, numbers[source]) for name, source in self.inputs.items() if source in numbers]

    # Out of the segment

    def send_whole(self, name: str, value: Any) -> CrossingForm:
        """Passes a value out of the segment as one array."""
        if isinstance(value, Deferred):
            value = value.tensor
        if isinstance(value, Tensor) and value.value is None:
            self.outputs[name] = value
            return CrossingForm(sizes=self._named(name, value.shape))
        self.constants[name] = array = value.value if isinstance(value, Tensor) else value
        return CrossingForm("constant" if isinstance(array, np.ndarray) and not array.dtype.hasobject else "array")

    def send(self, name: str, value: Any) -> CrossingForm:
        """Passes a value out of the segment, in a form that a later segment can still translate with."""
        if isinstance(value, Half) and isinstance(value.wide, Dequantized):
            return self.send(name, value.wide)._replace(is_half=True)
        if isinstance(value, Dequantized):
            form = CrossingForm("codes", parts=(CrossingForm(),) * len(_PARTS), axis=value.encoding.axis)
            return form._replace(
                parts=tuple(map(self.send_whole, form.names(name), (value.codes, *value.encoding[:2])))
            )
        form = self.send_whole(name, value)
        if isinstance(value, SizeArray) and value.dtype in (INT32, INT64):
            return CrossingForm("sizes", self._named(f"{name}\0values", tuple(value.entries.flat)))
        return form

    def _named(self, name: str, sizes: tuple[Size, ...]) -> tuple[int | str, ...]:
        """Equal expressions get one name, and so one symbol."""
        names = self._symbol_names
        return tuple(
            names.setdefault(size.number, f"{name}\0{place}") if type(size) is Symbolic else int(size)
            for place, size in enumerate(sizes)
        )
