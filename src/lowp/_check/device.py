"""A device's outputs against a model's, operator by operator.

A device may have run the whole model, so that one fault reaches every later layer, or each layer on the model's own
inputs. So a layer is right if it follows from either.
"""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from lowp._bench.models import attempt
from lowp._check.compare import codes_apart, far_channels
from lowp._check.product import common_causes
from lowp._check.slack import slack
from lowp._diagnosis.diagnose import MAX_RESULTS, diagnose
from lowp._diagnosis.stage_faults import LAYOUT_WORDING, other_orders
from lowp._operations import Operation
from lowp._operations.arithmetic import Arithmetic
from lowp._operations.trace import RecordedRun

_Tensors = dict[str, np.ndarray]  # by name
_NO_CAUSE: dict[str, Any] = {"channels": [], "causes": [], "values": {}, "report": ""}


def _diagnosis(product: Arithmetic, x: np.ndarray, found: np.ndarray) -> dict[str, Any]:
    x, y = product.as_input(x), product.as_output(found)
    batch = y.shape[:-2] if product.is_batched else ()
    a, b = (np.broadcast_to(v, (*batch, *v.shape[-2:])) if batch else v for v in (x, product.weights))
    matrices = ((y[i], product._replace(weights=b[i]).prepared(), a[i]) for i in np.ndindex(batch))
    reports = [diagnose(*matrix, scale=product.scale) for matrix in matrices]
    causes = common_causes([report.causes for report in reports])
    shown = next((report for report in reports if not report.exact), reports[0])
    return {"causes": causes, "values": shown._values if causes else {}, "report": str(shown)}


def _layout(found: np.ndarray, expected: np.ndarray) -> dict[str, Any]:
    for order, restored in other_orders(found):
        if np.array_equal(restored, expected):
            value = LAYOUT_WORDING.format(order)
            return {"causes": ["layout"], "values": {"layout": value}, "report": f"Cause: layout; {value}."}
    return {}


def _count(found: _Tensors, expected: _Tensors, allowed: Mapping[str, float]) -> dict[str, int]:
    apart = [codes_apart(y, expected[name], allowed.get(name, 0)) for name, y in found.items()]
    differing = sum(int(np.count_nonzero(one)) for one in apart)
    return {"differing": differing, "largest": max(int(one.max(initial=0)) for one in apart)}


class DeviceFollower:
    """Follows a device through `trace`, which is a run of the model at `path` by a session of the class `opener`."""

    def __init__(self, path: Path, opener: Callable[[bytes], Any], trace: RecordedRun) -> None:
        self._path, self._opener, self._trace = path, opener, trace
        self._changed: _Tensors = {}  # what the device holds, where that is not the model's
        self._unseen: set[str] = set()  # tensors that it has computed, with no file to show them

    @cached_property
    def _cut(self) -> Callable[[Operation, Mapping[str, np.ndarray]], bytes]:
        return importlib.import_module(f"lowp._check.{self._path.suffix.lower()[1:]}_parts").cutter(self._path)

    def _alone(self, operation: Operation, changed: _Tensors) -> tuple[Any, _Tensors]:
        """A session of this one operator, and its feeds."""
        tensors = self._trace.tensors
        feeds = {name: changed.get(name, tensors[name]) for name in operation.inputs.values() if name in tensors}
        with warnings.catch_warnings(action="ignore"):  # that an operator such as a sum has no integer layer
            return self._opener(self._cut(operation, feeds)), feeds

    def _slack(self, operation: Operation) -> dict[str, float]:
        names, (session, feeds) = list(operation.outputs.values()), self._alone(operation, {})
        return dict(zip(names, slack(session, names, feeds), strict=True))

    def _run_alone(self, operation: Operation, changed: _Tensors) -> _Tensors:
        tensors, names = self._trace.tensors, list(operation.outputs.values())
        session, feeds = self._alone(operation, changed)
        results = dict(zip(names, map(np.asarray, session.run(names, feeds)), strict=True))
        if any(y.shape != tensors[name].shape for name, y in results.items()):
            raise ValueError("its outputs change their shapes")
        return results

    def _explained(
        self, operation: Operation, changed: _Tensors, found: _Tensors, expected: _Tensors, allowed: Mapping[str, float]
    ) -> dict[str, Any]:
        result = _count(found, expected, allowed) | _NO_CAUSE | {"inputs": "device" if changed else "model"}
        if not result["differing"]:
            return result
        product, source = self._trace.arithmetic(operation, changed), operation.inputs.get("input", "")
        name = next(name for name, y in found.items() if codes_apart(y, expected[name]).any())
        if product and product.output == name and found[name].size <= MAX_RESULTS:
            result["channels"] = far_channels(product.as_output(codes_apart(found[name], expected[name])))
            result |= _diagnosis(product, changed.get(source, self._trace.tensor(source)), found[name])
        # This names the tensor's own axes, which in ONNX are not the layer's.
        layout = _layout(found[name], expected[name])
        return result | layout | {"causes": result["causes"] or layout.get("causes", [])}

    def compare(self, operation: Operation, found: _Tensors) -> dict[str, Any] | None:
        """Takes the operators in order, each with those of its outputs that the device gave."""
        tensors, read = self._trace.tensors, operation.inputs.values()
        golden = {name: tensors[name] for name in operation.outputs.values() if name in tensors}
        changed = {name: self._changed[name] for name in read if name in self._changed}
        followed = attempt(partial(self._run_alone, operation, changed))[0] if changed else None
        held = (followed or {}) | found
        self._changed |= {name: y for name, y in held.items() if not np.array_equal(y, golden.get(name, y))}
        self._unseen.update(golden.keys() - found.keys())
        if not found:
            return None
        bases = [({}, golden), *([(changed, followed)] if followed else [])]
        floats_differ = any(y.dtype.kind == "f" and name in self._changed for name, y in found.items())
        allowed = (attempt(partial(self._slack, operation))[0] if floats_differ else None) or {}
        results = []
        for inputs, expected in sorted(bases, key=lambda base: _count(found, base[1], allowed)["differing"]):
            results.append(self._explained(operation, inputs, found, expected, allowed))
            if results[-1]["causes"] or not results[-1]["differing"]:
                break
        best = results[-1] if results[-1]["causes"] else results[0]
        return best | {"inputs_are_seen": self._unseen.isdisjoint(read)}
