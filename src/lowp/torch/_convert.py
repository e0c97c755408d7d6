"""`convert`: which of a model's layers move to lowp."""

from __future__ import annotations

import copy
import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn

from lowp.torch._linear import LowpLinear

Model = TypeVar("Model", bound=nn.Module)

# A subclass that defines only these computes what its base class does.
_HARMLESS_OVERRIDES = {"__init__", "__repr__", "extra_repr", "reset_parameters"}


def convert(model: Model, *, filter: Callable[[str, nn.Module], bool] | None = None) -> Model:
    """A copy of `model`, in eval mode, whose nn.Linear and GPT-2-style Conv1D layers run on lowp in 8 bits.

    `filter(name, module)` chooses among those layers. Without it, all are converted but those tied to an embedding.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    if filter is not None and not callable(filter):
        raise TypeError(f"filter must be a function of (name, module), or None, not {filter!r}")
    chosen = filter or _not_tied_to_an_embedding(model)
    # MultiheadAttention never calls its out_proj, and only reads the weights.
    refused = {id(module.out_proj) for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    for name, module in model.named_modules(remove_duplicate=False):
        if id(module) in refused or not (_is_plain_linear(module) and chosen(name, module)):
            refused.add(id(module))
    converted = _copy_replacing(model, {name: m for name, m in model.named_modules() if id(m) not in refused})
    if not any(isinstance(module, LowpLinear) for module in converted.modules()):
        warnings.warn(
            f"nothing in this {type(model).__name__} runs on lowp: it has no plain nn.Linear or Conv1D layer that "
            + ("filter accepts" if filter else "is not tied to an embedding"),
            stacklevel=2,
        )
    converted.eval()
    return converted


def _not_tied_to_an_embedding(model: nn.Module) -> Callable[[str, Any], bool]:
    """A tied layer saves no memory, and a language model's head loses the most accuracy."""
    embeddings = (module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag))
    tables = {embedding.weight.data_ptr() for embedding in embeddings} - {0}  # meta tensors have no address
    return lambda name, module: module.weight.data_ptr() not in tables


def _is_plain_linear(module: nn.Module) -> bool:
    """Whether `module` is a linear layer with nothing added that a replacement would lose."""
    # A model can hold a Conv1D only if transformers has been imported.
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", nn.Linear)
    base = next((base for base in (nn.Linear, conv1d) if isinstance(module, base)), None)
    if base is None:
        return False
    added = [vars(subclass) for subclass in type(module).__mro__ if subclass not in base.__mro__]
    methods = {name for members in added for name, member in members.items() if hasattr(member, "__get__")}
    return (
        methods <= _HARMLESS_OVERRIDES | {"__dict__", "__weakref__"}
        and "forward" not in vars(module)
        and module._parameters.keys() <= {"weight", "bias"}
        and not (module._buffers or module._modules or module._forward_hooks or module._forward_pre_hooks)
    )


def _copy_replacing(model: Model, layers: dict[str, nn.Module]) -> Model:
    """A deep copy of `model`, with `layers` replaced."""
    # In deepcopy's memo, they take their originals' places everywhere, and no float weight of theirs is copied.
    memo: dict[int, Any] = {id(module): _replacement(name, module) for name, module in layers.items()}
    # Pruning and the older weight_norm keep a computed weight, which deepcopy refuses.
    members = (member for module in model.modules() for member in vars(module).values())
    memo |= {id(m): m.detach().clone() for m in members if isinstance(m, Tensor) and not m.is_leaf}
    for module in layers.values():
        # A parent may read these: Conv1D's `nf`, for one.
        layer = memo[id(module)]
        vars(layer).update({key: copy.deepcopy(v, memo) for key, v in vars(module).items() if not hasattr(layer, key)})
    return copy.deepcopy(model, memo)


def _replacement(name: str, module: Any) -> LowpLinear:
    try:
        return LowpLinear(module.weight, module.bias, columns_first=isinstance(module, nn.Linear))
    except (TypeError, ValueError) as error:
        raise type(error)(f"cannot convert layer {name or type(module).__name__!r}: {error}") from error
