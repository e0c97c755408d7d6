"""A convolution's geometry: what is legal, and how large the result is."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from lowp._spec.checks import INT32, check_choice, check_integer, check_integers
from lowp._spec.symbols import Symbolic, is_zero, larger

Pair = tuple[int, int]
_PADDING_FORMS = 'an integer, (h, w), ((top, bottom), (left, right)), "valid" or "same"'


class Window(NamedTuple):
    """Each pair is (down, across), and `axis` picks from it."""

    size: Pair
    stride: Pair
    dilation: Pair
    padding: tuple[Pair, Pair] | None  # None for "same"

    def extent(self, axis: int, outputs: int) -> int:
        """How many pixels of the padded image this many neighbouring outputs span."""
        return (outputs - 1) * self.stride[axis] + (self.size[axis] - 1) * self.dilation[axis] + 1

    def padding_for(self, axis: int, length: int) -> Pair:
        if self.padding:
            return self.padding[axis]
        total = larger(self.extent(axis, 1) - 1 - (length - 1) % self.stride[axis], 0)
        return total // 2, total - total // 2

    def pads(self, height: int, width: int) -> bool:
        """Whether it may, where the sizes are symbolic."""
        return not all(map(is_zero, (*self.padding_for(0, height), *self.padding_for(1, width))))

    def transposed(self) -> Window:
        return Window(self.size[::-1], self.stride[::-1], self.dilation[::-1], self.padding and self.padding[::-1])

    def outputs(self, axis: int, length: int) -> int:
        if not self.padding:
            return -(-length // self.stride[axis])
        padded, needed = length + sum(self.padding[axis]), self.extent(axis, 1)
        if padded < needed:
            raise ValueError(
                f"x has a {('height', 'width')[axis]} of {padded} with its padding, but w's window spans {needed}; "
                "add padding, and check that x is (batch, height, width, channels)"
            )
        return (padded - needed) // self.stride[axis] + 1


def _check_pair(name: str, value: Any) -> Pair:
    values = check_integers(name, value, (1, INT32[1])).values
    if values.shape not in ((), (1,), (2,)):
        raise ValueError(f"{name} must be an integer or a pair (h, w), not {value!r}")
    return int(values.flat[0]), int(values.flat[-1])


def _check_padding(padding: Any) -> tuple[Pair, Pair] | None:
    if isinstance(padding, str):
        check_choice("padding", padding, ("valid", "same"))
        return None if padding == "same" else ((0, 0), (0, 0))
    if type(padding) is tuple and any(type(pair) is tuple and Symbolic in map(type, pair) for pair in padding):
        return padding  # lowp's own, from a model's sizes
    values = check_integers("padding", padding, (0, INT32[1])).values
    if values.shape not in ((), (1,), (2,), (2, 2)):
        reason = "; libraries order a flat four differently" if values.shape == (4,) else ""
        raise ValueError(f"padding must be {_PADDING_FORMS}, not {padding!r}{reason}")
    (top, bottom), (left, right) = np.broadcast_to(values[:, None] if values.ndim == 1 else values, (2, 2)).tolist()
    return (top, bottom), (left, right)


def check_window(w_shape: tuple[int, ...], stride: Any, padding: Any, dilation: Any) -> Window:
    if len(w_shape) != 4 or 0 in w_shape[1:3]:
        raise ValueError(
            f"w must have shape (out_channels, height, width, in_channels // groups), with a height and width "
            f"of at least 1, not {w_shape}"
        )
    size = w_shape[1], w_shape[2]
    return Window(size, _check_pair("stride", stride), _check_pair("dilation", dilation), _check_padding(padding))


def check_groups(groups: Any, out_channels: int) -> int:
    count = check_integer("groups", groups, (1, INT32[1]))
    if out_channels % count:
        raise ValueError(f"groups must divide w's {out_channels} out_channels, which {count} does not")
    return count
