"""Which function translates each kind of node, and what it declares about codes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from lowp._graph.tensor import Tensor, labelled
from lowp.onnx._node import Node
from lowp.onnx._translate.values import Deferred, NoGraphForm, Value

Translator = TypeVar("Translator", bound=Callable[..., Any])

TRANSLATORS: dict[str, Callable[..., Any]] = {}
"""Each takes a node and its inputs, where None is an omitted one, and gives a value or a tuple of them."""


Predicate = Callable[..., bool]
"""It takes what a translator does, but may read no size of an input: it is also asked at load, of stand-ins."""

INTEGER_LAYERS: dict[str, Predicate] = {}
KEEPERS_OF_CODES: dict[str, Predicate] = {}


def always(*_: Any) -> bool:
    return True


def translates(
    *kinds: str, multiplies_integers: Predicate | None = None, keeps_codes: Predicate | None = None
) -> Callable[[Translator], Translator]:
    """Registers a translator. `session.lowp_nodes` is worked out from the two predicates.

    `multiplies_integers` says whether the node is a product or a convolution of codes.
    `keeps_codes` says whether its results are still `Dequantized`, given a first input that has one scale.
    """

    def register(translator: Translator) -> Translator:
        TRANSLATORS.update(dict.fromkeys(kinds, translator))
        if multiplies_integers:
            INTEGER_LAYERS.update(dict.fromkeys(kinds, multiplies_integers))
        if keeps_codes:
            KEEPERS_OF_CODES.update(dict.fromkeys(kinds, keeps_codes))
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
