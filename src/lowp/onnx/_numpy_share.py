"""One warning for a session whose time goes mostly to NumPy."""

from __future__ import annotations

import warnings
from collections import defaultdict
from typing import Any

from lowp._cpu import Team
from lowp._graph.model import Step
from lowp._graph.runner import Arrays, Content, ModelFormat, Request, Runner
from lowp.onnx._advice import listed
from lowp.onnx._node import Node

_LEAST_SECONDS = 0.002  # in NumPy: a guess at what is worth a warning, and more than a first call's overheads
_MOST_KINDS = 5


class Tally:
    """The seconds of all of a session's runs so far, without translating or compiling. Threads may lose a few."""

    def __init__(self) -> None:
        self.native = self.in_numpy = 0.0
        self.has_warned = False
        self._by_node: defaultdict[Node, float] = defaultdict(float)

    def add(self, node: Node, seconds: float) -> None:
        self._by_node[node] += seconds
        self.in_numpy += seconds

    @property
    def is_mostly_numpy(self) -> bool:
        return self.in_numpy > max(self.native, _LEAST_SECONDS)

    def message(self) -> str:
        seconds, total = self._by_node.copy(), self.native + self.in_numpy
        by_kind: dict[str, list[Node]] = {}
        for node in sorted(seconds, key=seconds.__getitem__, reverse=True):
            by_kind.setdefault(node.kind, []).append(node)
        shares = {listed(nodes): sum(seconds[node] for node in nodes) / total for nodes in by_kind.values()}
        slowest = sorted(shares, key=shares.__getitem__, reverse=True)[:_MOST_KINDS]
        parts = "; ".join(f"{shares[nodes]:.0%} in {nodes}" for nodes in slowest)
        return (
            f"NumPy takes {self.in_numpy / total:.0%} of this model's time, as some nodes have no native form: "
            f"{parts}. session.explain(feeds) lists every step, and onnxruntime may be faster for this model"
        )


class TalliedRunner(Runner):
    """Runs the body of a control node, and adds its times to the model's tally."""

    def __init__(self, tally: Tally, format: ModelFormat, content: Content | None, team: Team | None) -> None:
        super().__init__(format, content, team)
        self.tally = tally

    def count_native(self, seconds: float) -> None:
        self.tally.native += seconds


class WarningRunner(TalliedRunner):
    """Runs a session, and warns once if NumPy takes most of the time. `explain` shows that, so it never warns."""

    def run(self, request: Request, feeds: Arrays, steps: list[Step] | None = None) -> list[Any]:
        results, tally = super().run(request, feeds, steps), self.tally
        if steps is None and not tally.has_warned and tally.is_mostly_numpy:
            tally.has_warned = True
            warnings.warn(tally.message(), stacklevel=3)
        return results
