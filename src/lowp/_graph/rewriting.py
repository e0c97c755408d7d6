"""Passes that give an equal graph, a tensor at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from lowp._graph import reference
from lowp._graph.sizes import Size, is_fixed
from lowp._graph.tensor import Tensor, folded


def rewritten(outputs: Sequence[Tensor], rewrite: Callable[[Tensor], Tensor], folds: bool = True) -> list[Tensor]:
    """`rewrite` meets each tensor once its inputs are the new ones. What thereby becomes constant may be folded."""
    new: dict[Tensor, Tensor] = {}
    for tensor in reference.ordered(outputs):
        inputs = tuple([new[source] for source in tensor.inputs])
        same_inputs = all(mine is theirs for mine, theirs in zip(inputs, tensor.inputs, strict=True))
        result = rewrite(tensor if same_inputs else replace(tensor, inputs=inputs))
        new[tensor] = folded(result) if folds and result is not tensor else result
    return [new[tensor] for tensor in outputs]


def with_sizes(substitute: Callable[[Size], Size], tensor: Tensor) -> Tensor:
    if is_fixed((*tensor.shape, *tensor.op.sizes)):
        return tensor
    return replace(tensor, op=tensor.op.with_sizes(substitute), shape=tuple(map(substitute, tensor.shape)))
