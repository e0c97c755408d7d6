"""The session: one step for each tensor, and a run of just the steps that the wanted tensors need."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lowp.onnx._feeds import check_feeds, private_copy
from lowp.onnx._fusion import LAYERS, fused_steps
from lowp.onnx._graph import Graph, ModelSource, load_model
from lowp.onnx._node import Step
from lowp.onnx._operators import ON_LOWP, step_for
from lowp.onnx._remember import remember_last

_RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")


class _Schedule(NamedTuple):
    inputs: list[str]  # that must be fed
    steps: list[tuple[Step, set[str]]]  # each with the tensors that nothing after it needs


class Session:
    """An ONNX model whose 8-bit products and convolutions run on lowp, and whose other nodes run in NumPy.

    `path_or_model` is a path, an `onnx.ModelProto` (left unchanged) or a serialized model.
    Constant weights are packed once, in the first run. Many threads may call `run` at once.
    """

    def __init__(self, path_or_model: ModelSource) -> None:
        self._graph = graph = Graph(load_model(path_or_model))
        fused = {step.outputs[0]: step for step in fused_steps(graph)}
        steps = [fused.get(node.outputs[0]) or step_for(node) for node in graph.ordered_nodes if node.outputs]
        self._steps = _remember_constant_steps(steps, set(graph.constants))
        self._schedule = remember_last(self._plan)
        fused_layers = {step.node for step in fused.values() if step.node.kind in LAYERS}
        nodes = [inner for node in graph.nodes for inner in node.nested()]
        self._lowp_nodes = [node.name for node in nodes if node.kind in ON_LOWP or node in fused_layers]
        if not self._lowp_nodes:
            warnings.warn(
                "nothing in this model runs on lowp, as no product or convolution in it has two 8-bit operands; "
                "quantize it first, with quantize_static or quantize_dynamic from onnxruntime.quantization",
                stacklevel=2,
            )

    @property
    def lowp_nodes(self) -> list[str]:
        """The names of the nodes that run on lowp. A node without a name goes by that of its output."""
        return list(self._lowp_nodes)

    def run(self, names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        """The tensors called `names`, inner ones too, or for None the model's outputs."""
        wanted = self._check_names(names)
        schedule = self._schedule(wanted)
        values = {"": None, **self._graph.constants, **check_feeds(feeds, self._graph.inputs, schedule.inputs)}
        with np.errstate(all="ignore"):  # infinities are ordinary values in a model
            for step, finished in schedule.steps:
                try:
                    values.update(zip(step.outputs, step.run(*(values[name] for name in step.inputs)), strict=True))
                except Exception as error:
                    error.add_note(f"in {step.node}")
                    raise
                for name in finished:
                    del values[name]
        return [private_copy(values[name]) for name in wanted]

    def _check_names(self, names: Any) -> tuple[str, ...]:
        if names is not None and (isinstance(names, str | Mapping) or not np.iterable(names)):
            raise TypeError(f"names must be None or a list such as {self._graph.outputs}, not a {type(names).__name__}")
        wanted = () if names is None else tuple(names)
        for name in wanted:
            if not isinstance(name, str):
                raise TypeError(f"names must hold strings, such as {self._graph.outputs[0]!r}, not {name!r}")
            if not self._graph.defines(name):
                similar = difflib.get_close_matches(name, self._graph.producers) or self._graph.outputs
                raise ValueError(f"names has {name!r}, which is not a tensor of the model; it has {similar}")
        return wanted or tuple(self._graph.outputs)

    def _plan(self, wanted: tuple[str, ...]) -> _Schedule:
        needed = {"", *wanted}
        steps = []
        for step in reversed(self._steps):
            if not needed.isdisjoint(step.outputs):
                steps.append((step, {*step.inputs, *step.outputs} - needed))
                needed.update(step.inputs)
        inputs = [name for name in self._graph.inputs if name in needed and name not in self._graph.constants]
        return _Schedule(inputs, steps[::-1])


def _remember_constant_steps(steps: list[Step], constants: set[str]) -> list[Step]:
    """`steps`, where those that depend on constants alone run again only if a feed overrides one."""
    known = {"", *constants}
    result = []
    for step in steps:
        if known.issuperset(step.inputs) and not any(node.kind.startswith(_RANDOM) for node in step.node.nested()):
            known.update(step.outputs)
            step = step._replace(run=remember_last(step.run))
        result.append(step)
    return result
