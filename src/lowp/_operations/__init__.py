"""A model as hardware sees it: its operators in order, each from codes to codes.

Each format lists them from its parsed file, so nothing here depends on how a session fuses or plans them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lowp._operations.arithmetic import Arithmetic

if TYPE_CHECKING:
    from lowp._conv import Conv2d
    from lowp._layer import Layer

Values = Callable[[str], np.ndarray]  # a tensor by its name


class NoArithmetic(Exception):
    """An operator is not one product with one stage, or a value that it needs is known only in a run."""


class Operation(NamedTuple):
    name: str
    operator: str
    inputs: dict[str, str]  # tensors' names by their roles, constants too
    outputs: dict[str, str]
    parameters: dict[str, Any]
    codings: Mapping[str, tuple[Any, Any]]  # the scale and zero point, for each role that has constant ones
    product: Callable[[Values], Arithmetic] | None = None  # only an integer product or convolution has one

    def arithmetic(self, values: Values) -> Arithmetic | None:
        try:
            return self.product(values) if self.product else None
        except NoArithmetic:
            return None


def roles(stem: str, names: Iterable[str]) -> dict[str, str]:
    """`input`, `input_1` and so on, by place. An omitted tensor has an empty name."""
    return {f"{stem}_{place}" if place else stem: name for place, name in enumerate(names) if name}


@dataclass(frozen=True)
class ModelLayer:
    """`layer(as_input(x))` equals `as_output(y)`, where `x` and `y` are the tensors called `input` and `output`."""

    name: str
    operator: str
    input: str
    output: str
    layer: Layer | Conv2d | None = None  # None where no prepared layer can stand for it
    scale: np.ndarray | None = None
    as_input: Callable[[np.ndarray], np.ndarray] = np.asarray
    as_output: Callable[[np.ndarray], np.ndarray] = np.asarray


class Operations(ABC):
    @abstractmethod
    def __iter__(self) -> Iterator[Operation]:
        """In the order in which they run."""

    @abstractmethod
    def varies(self, name: str) -> bool:
        """Whether a run gives this tensor, and it is no constant."""

    @abstractmethod
    def constant(self, name: str) -> np.ndarray:
        """Raises `NoArithmetic` if the tensor is not one."""

    def layers(self) -> list[ModelLayer]:
        found = []
        for operation in (operation for operation in self if operation.product):
            names = operation.name, operation.operator, operation.inputs["input"]
            if (one := operation.arithmetic(self.constant)) and not one.is_batched:
                found.append(ModelLayer(*names, one.output, one.prepared(), one.scale, one.as_input, one.as_output))
            else:
                found.append(ModelLayer(*names, operation.outputs["output"]))
        return found
