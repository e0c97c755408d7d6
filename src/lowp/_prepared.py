"""What all prepared layers share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

from lowp._cpu import kernel_names


class Prepared:
    """Immutable, so a copy is the layer itself. It pickles as its arguments, to be packed anew on any CPU."""

    __slots__ = ()
    _kernel: str | None

    def _arguments(self) -> dict[str, Any]:
        """The keywords that build this layer again on any CPU."""
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self), self._arguments(), self._kernel)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


def _rebuild(build: Callable[..., Prepared], arguments: dict[str, Any], kernel: str | None) -> Prepared:
    return build(**arguments, kernel=kernel if kernel in kernel_names() else None)
