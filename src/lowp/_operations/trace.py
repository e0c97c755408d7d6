"""One run of a model, with every operator's tensors."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from lowp._operations import NoArithmetic, Operation
from lowp._operations.arithmetic import Arithmetic


def file_stem(place: int, operation: Operation, role: str) -> str:
    """A tensor's name may hold anything, so its files are named by the operator's place and kind."""
    kind = re.sub(r"[^a-z0-9]+", "_", operation.operator.lower())[-40:].strip("_")
    return f"{place:03}_{kind}_{role}"


class RecordedRun:
    """`tensors` has those that vary, from a single run, so that a stateful model takes one step."""

    def __init__(self, session: Any, feeds: Mapping[str, np.ndarray]) -> None:
        self._session, self._source = session, session._operations()
        self._feeds = {name: x for name, x in feeds.items() if name not in session._fixed}
        self.operations: list[Operation] = list(self._source)
        used = (name for one in self.operations for name in (*one.inputs.values(), *one.outputs.values()))
        names = [name for name in dict.fromkeys(used) if self._source.varies(name)]
        results = zip(names, session.run(names, self._feeds) if names else (), strict=True)
        self.tensors = {name: np.asarray(x) for name, x in results if _holds_numbers(x)}

    def arrays(self, names: Mapping[str, str]) -> dict[str, np.ndarray]:
        """The named arrays, by role. Values that are not arrays of numbers are left out."""
        found = {}
        for role, name in names.items():
            try:
                found[role] = self.tensors[name] if name in self.tensors else self._source.constant(name)
            except NoArithmetic:
                continue
        return {role: x for role, x in found.items() if _holds_numbers(x)}

    def arithmetic(self, operation: Operation, changed: Mapping[str, np.ndarray] | None = None) -> Arithmetic | None:
        """`changed` are tensors to use in place of this run's."""
        given = changed or {}
        return operation.arithmetic(lambda name: given[name] if name in given else self.tensor(name))

    def tensor(self, name: str) -> np.ndarray:
        """The named tensor's values. One that lies inside an operation takes another run."""
        if name in self.tensors:
            return self.tensors[name]
        return self._session.run([name], self._feeds)[0] if self._source.varies(name) else self._source.constant(name)


def _holds_numbers(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
