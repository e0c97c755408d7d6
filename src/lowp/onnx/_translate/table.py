"""Which function translates each kind of node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from lowp._graph.tensor import Tensor, labelled
from lowp.onnx._node import Node
from lowp.onnx._translate.values import Deferred, NoGraphForm, Value

Translator = TypeVar("Translator", bound=Callable[..., Any])

TRANSLATORS: dict[str, Callable[..., Any]] = {}
"""Each takes a node and its inputs, where None is an omitted one, and gives a value or a tuple of them."""


def translates(*kinds: str) -> Callable[[Translator], Translator]:
    def register(translator: Translator) -> Translator:
        TRANSLATORS.update(dict.fromkeys(kinds, translator))
        return translator

    return register


def padded(inputs: Sequence[Any], length: int) -> list[Any]:
    """With None for the inputs that a node leaves off the end. Any past `length` are for forms that lowp lacks."""
    if any(value is not None for value in inputs[length:]):
        raise NoGraphForm
    return [*inputs, *[None] * length][:length]


def translate(node: Node, inputs: Sequence[Value | None]) -> dict[str, Value]:
    """The node's outputs, by name."""
    if node.kind not in TRANSLATORS:
        raise NoGraphForm
    source = node.source
    with node.blamed(), labelled(source):
        result = TRANSLATORS[node.kind](node, *inputs)
    results = result if isinstance(result, tuple) else (result,)
    if any(node.outputs[len(results) :]):
        raise NoGraphForm
    outputs: dict[str, Value] = {}
    for name, value in zip(node.outputs, results, strict=False):
        if isinstance(value, Deferred) and source not in value.label and all(value is not x for x in inputs):
            value.label = (*value.label, source)
        if name:
            outputs[name] = value.value if isinstance(value, Tensor) and value.value is not None else value
    return outputs
