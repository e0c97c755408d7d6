"""`convert`: which of a model's layers move to lowp."""

from __future__ import annotations

import ctypes
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from lowp.torch._copying import Model, check_wrappers, copy_replacing
from lowp.torch._layer import LowpLayer
from lowp.torch._pretrained import record_layers
from lowp.torch._replace import CONVOLUTIONS, empty_layer, extra_attributes, is_plain, leave_fused_paths, swap
from lowp.torch._scheme import Scheme

_CONVOLUTIONS_HINT = "convolutions=True would convert its Conv1d and Conv2d layers"
_TIED_HINT = "filter=lambda name, module: True would convert the layers that are tied to an embedding"


def convert(
    model: Model,
    *,
    filter: Callable[[str, nn.Module], bool] | None = None,
    bits: int = 8,
    block_size: int | None = None,
    convolutions: bool = False,
    inplace: bool = False,
) -> Model:
    """A copy of `model`, in eval mode, whose nn.Linear and GPT-2-style Conv1D layers run on lowp.

    `filter(name, module)` chooses among those layers. Without it, all are converted but those tied to an embedding.
    `bits` and `block_size` are `lowp.Dense`'s. `convolutions` adds nn.Conv1d and nn.Conv2d, always in 8 bits.
    `inplace` changes `model` itself, and lets go of each float weight as soon as its layer is converted.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    if filter is not None and not callable(filter):
        raise TypeError(f"filter must be a function of (name, module), or None, not {filter!r}")
    for name, flag in ("convolutions", convolutions), ("inplace", inplace):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, not {flag!r}")
    scheme = Scheme.checked(bits, block_size)
    names, hints = _choose(model, filter, convolutions)
    out_of_reach = _out_of_reach(model)
    if inplace:
        converted = _convert_in_place(model, names, scheme)
    else:
        modules = {name: model.get_submodule(name) for name in names}
        converted = copy_replacing(model, {m: _replacement(name, m, scheme) for name, m in modules.items()})
        _finish(converted)
    _release_freed_memory()
    _warn_of_floats(converted, hints, out_of_reach)
    return converted


def _choose(model: nn.Module, filter: Callable | None, convolutions: bool) -> tuple[list[str], Counter[str]]:
    """The layers to convert, and how many more weights each other option would convert."""
    embeddings = (module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag))
    tables = {embedding.weight.data_ptr() for embedding in embeddings} - {0}  # meta tensors have no address
    # MultiheadAttention never calls its out_proj, and only reads the weights.
    refused = {id(module.out_proj) for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    hints: Counter[str] = Counter()
    module: Any
    for name, module in model.named_modules(remove_duplicate=False):
        if id(module) not in refused and is_plain(module):
            if isinstance(module, CONVOLUTIONS) and not convolutions:
                hints[_CONVOLUTIONS_HINT] += module.weight.numel()
            elif filter is None and module.weight.data_ptr() in tables:
                # A tied layer saves no memory, and a language model's head loses the most accuracy.
                hints[_TIED_HINT] += module.weight.numel()
            elif filter is None or filter(name, module):
                continue
        refused.add(id(module))
    return [name for name, module in model.named_modules() if id(module) not in refused], hints


def _out_of_reach(model: nn.Module) -> Counter[str]:
    """The size of each matrix, or stack of them, that no option converts. An embedding is no product's."""
    projections = {id(module.out_proj) for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    covered = {
        id(weight)
        for module in model.modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) or (is_plain(module) and id(module) not in projections)
        for weight in module.parameters()
    }
    weights = ((name, weight) for name, weight in model.named_parameters() if id(weight) not in covered)
    return Counter({name: weight.numel() for name, weight in weights if not is_lazy(weight) and weight.ndim > 1})


def _replacement(name: str, module: Any, scheme: Scheme) -> LowpLayer:
    try:
        layer = empty_layer(module, scheme)
        layer.load({"weight": module.weight, "bias": module.bias})
    except (TypeError, ValueError) as error:
        raise type(error)(f"cannot convert layer {name or type(module).__name__!r}: {error}") from error
    return layer


def _convert_in_place(model: Model, names: list[str], scheme: Scheme) -> Model:
    if "" in names:
        raise ValueError(f"inplace=True cannot replace the model itself, a lone {type(model).__name__}; leave it out")
    check_wrappers(model, {id(model.get_submodule(name)) for name in names})
    try:
        for name in names:
            module = model.get_submodule(name)
            layer = _replacement(name, module, scheme)
            vars(layer).update(extra_attributes(module, layer))
            swap(model, module, layer)
    finally:  # a model that is partly converted must still save as what it is
        _finish(model)
    return model


def _finish(model: nn.Module) -> None:
    leave_fused_paths(model)
    record_layers(model)
    model.eval()


def _release_freed_memory() -> None:
    """glibc would keep the holes that each layer's temporaries leave between the packed weights."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def _warn_of_floats(model: nn.Module, hints: Counter[str], out_of_reach: Counter[str]) -> None:
    layers, kind = [module for module in model.modules() if isinstance(module, LowpLayer)], type(model).__name__
    on_lowp = sum(layer.weight.numel() for layer in layers)
    names = [name for name, _ in out_of_reach.most_common()]
    experts = [name for name in names if "expert" in name.lower()]
    if names:
        hint = f"no option converts {(experts or names)[0]!r} or its like, which no plain nn.Linear computes with"
        hints = hints + Counter({hint: out_of_reach.total()})
    advice = "; ".join(hint for hint, _ in hints.most_common())
    if not layers:
        reason = advice or "it has no plain nn.Linear or Conv1D layer, or filter accepts none"
        warnings.warn(f"nothing in this {kind} runs on lowp: {reason}", stacklevel=3)
    elif hints.total() > on_lowp or experts:
        share = hints.total() / (hints.total() + on_lowp)
        warnings.warn(f"{share:.0%} of the weights in this {kind}'s layers were left in float: {advice}", stacklevel=3)
