"""Random inputs that suit a model, knowing only their names, shapes and dtypes."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from lowp._graph.session import Port

Sizes = Mapping[str, tuple[int, ...]]  # by name: a free size, or an input's whole shape
Ranges = Mapping[str, tuple[range, ...]]


def parse_ranges(text: str) -> tuple[str, tuple[range, ...]]:
    """As `parse_size`, where any size may also be LOW..HIGH."""
    name, _, sizes = text.rpartition("=")
    if not name or ".." not in sizes:
        name, fixed = parse_size(text)
        return name, tuple(range(size, size + 1) for size in fixed)
    matches = [re.fullmatch(r"([1-9]\d*)(?:\.\.(\d+))?", size) for size in sizes.split("x")]
    ranges = tuple(range(int(each[1]), int(each[2] or each[1]) + 1) if each else range(0) for each in matches)
    if not all(ranges):
        raise ValueError(
            f"--size must give a range like tokens=8..128, from 1 up and with its low end first, not {text!r}"
        )
    return name, ranges


def draw_sizes(ranges: Ranges, seed: int) -> Sizes:
    random = np.random.default_rng(seed)
    return {name: tuple(int(random.integers(each.start, each.stop)) for each in axes) for name, axes in ranges.items()}


def parse_size(text: str) -> tuple[str, tuple[int, ...]]:
    if not (match := re.fullmatch(r"(.+)=([1-9]\d*(?:x[1-9]\d*)*)", text)):
        raise ValueError(f"--size must be like tokens=128 or INPUT=1x128, with sizes of 1 or more, not {text!r}")
    return match[1], tuple(map(int, match[2].split("x")))


def size_names(ports: Sequence[Port]) -> list[str]:
    free = [size for port in ports for size in port.shape or () if isinstance(size, str)]
    return list(dict.fromkeys([*free, *(port.name for port in ports)]))


def _shape(port: Port, sizes: Sizes) -> tuple[int, ...]:
    if port.name in sizes:
        return sizes[port.name]
    if port.shape is None:
        raise ValueError(f"the model gives its input {port.name!r} no shape; add one, like --size {port.name}=1x128")
    shape = [sizes.get(size or "", (1,)) if not isinstance(size, int) else (size,) for size in port.shape]
    for name, given in zip(port.shape, shape, strict=True):
        if len(given) != 1:
            raise ValueError(f"--size {name} is one axis, so it takes one number, not {'x'.join(map(str, given))}")
    return tuple(size for (size,) in shape)


def _values(port: Port, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    dtype = port.dtype
    if dtype is None or dtype.kind not in "biuf":
        raise ValueError(f"the input {port.name!r} is a {port.type}, which cannot be made up; pass it with --input")
    if dtype.kind == "b" or "mask" in port.name.lower():
        return np.ones(shape, dtype)
    if dtype.kind == "f":
        return random.standard_normal(shape).astype(dtype)
    if dtype.itemsize > 2:  # probably indices, and a table is all but sure to have two rows
        return random.integers(0, 2, shape, dtype)
    low, quarter = np.iinfo(dtype).min, 2 ** (8 * dtype.itemsize - 2)
    return random.integers(low + quarter, low + 3 * quarter, shape, dtype)


def random_feeds(ports: Sequence[Port], sizes: Sizes, seed: int) -> dict[str, np.ndarray]:
    """A free size that `sizes` leaves out is 1."""
    random = np.random.default_rng(seed)
    return {port.name: np.asarray(_values(port, _shape(port, sizes), random)) for port in ports}
