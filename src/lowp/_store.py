"""Packed weights by their content, so that every plan, output list and tied use of a weight shares one copy.

The store only finds arrays. Plans own them, so each is freed with the last plan that reads it.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

_arrays: WeakValueDictionary[str, np.ndarray] = WeakValueDictionary()


def digest(*parts: object) -> str:
    """A hash of the values of arrays, of bytes, and of the `repr` of anything else."""
    hashed = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray) and not part.dtype.hasobject:
            order = sorted(range(part.ndim), key=lambda axis: -abs(part.strides[axis]))  # which may save a copy
            hashed.update(f"{part.dtype} {part.shape} {order};".encode())
            hashed.update(np.ascontiguousarray(part.transpose(order)).reshape(-1).view(np.uint8).data)
        else:
            plain = (part.shape, part.tolist()) if isinstance(part, np.ndarray) else part
            text = part if isinstance(part, bytes) else ascii(plain).encode()
            hashed.update(b"%d;" % len(text))
            hashed.update(text)
    return hashed.hexdigest()


def shared(make: Callable[[], np.ndarray], *recipe: object) -> np.ndarray:
    """What `make` gives, which nothing may write to. The `recipe` is all that it depends on."""
    key = digest(*recipe)
    known = _arrays.get(key)
    return _arrays.setdefault(key, make()) if known is None else known


def entries(arrays: Iterable[np.ndarray]) -> dict[str, np.ndarray]:
    """Those of `arrays` that are in the store, by their keys."""
    wanted = set(map(id, arrays))
    references: list[Any] = _arrays.valuerefs()  # in one step, since other threads may be adding to it
    return {reference.key: array for reference in references if id(array := reference()) in wanted}


def restore(found: Mapping[str, np.ndarray]) -> None:
    """Takes `entries` back, as from a file."""
    for key, array in found.items():
        _arrays.setdefault(key, array)
