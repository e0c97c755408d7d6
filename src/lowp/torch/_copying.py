"""Copying a model, and finding the functions in it that would still call its float layers."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lowp.torch._layer import LowpLayer
from lowp.torch._replace import extra_attributes

Model = TypeVar("Model", bound=nn.Module)


class _DetachingActivations(TorchFunctionMode):
    """deepcopy refuses a computed tensor, such as a pruned weight or an activation that the model keeps."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def copy_replacing(model: Model, replacements: dict[nn.Module, LowpLayer]) -> Model:
    # In deepcopy's memo, they take their originals' places everywhere, and no float weight of theirs is copied.
    memo: dict[int, Any] = {id(module): layer for module, layer in replacements.items()}
    with _DetachingActivations():
        for module, layer in replacements.items():
            vars(layer).update(copy.deepcopy(extra_attributes(module, layer), memo))
        copied = copy.deepcopy(model, memo)
    for module in copied.modules():
        for name, member in list(vars(module).items()):
            method = _without_compiler(member)
            if method is not member and isinstance(method, MethodType) and id(method.__self__) in memo:
                vars(module)[name] = MethodType(method.__func__, memo[id(method.__self__)])
    holders = {id(module) for module in model.modules() if any(child in replacements for child in module.modules())}
    check_wrappers(copied, holders)
    return copied


def _without_compiler(member: Any) -> Any:
    """`functools.wraps` copies torch.compile's marks to other wrappers too, so the id must be this function's own."""
    while isinstance(member, FunctionType) and vars(member).get("_torchdynamo_wrapper_id") == id(member):
        member = vars(member)["_torchdynamo_orig_callable"]
        if getattr(member, "__code__", None) is torch._dynamo.external_utils.wrap_inline(len).__code__:
            member = member.__wrapped__  # the frame that it adds around torch's own methods
    return member


def check_wrappers(model: nn.Module, float_modules: set[int]) -> None:
    """Neither copying nor replacing reaches into a function, which may hold one of the modules with these ids."""
    for path, module in model.named_modules():
        for name, member in vars(module).items():
            if callable(member) and not float_modules.isdisjoint(_reachable(member)):
                message = (
                    f"{path or type(model).__name__}.{name} is a function that holds the original float model, or part "
                    "of it; wrap the model after converting it, or pass inplace=True if it holds no layer directly"
                )
                if hasattr(type(module), name):
                    raise ValueError(message)
                warnings.warn(message, stacklevel=4)  # it may only read a setting


def _reachable(start: Any) -> set[int]:
    seen, stack = {id(start): start}, [start]
    while stack:
        found = {id(part): part for part in _held_by(stack.pop()) if id(part) not in seen}
        seen |= found
        stack += found.values()
    return set(seen)


def _held_by(value: Any) -> Iterator[Any]:
    if isinstance(value, FunctionType):
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # not assigned yet
                yield cell.cell_contents
        yield from (value.__defaults__, value.__kwdefaults__)
        named = (value.__globals__.get(name) for name in value.__code__.co_names)
        yield from filter(callable, named)
    elif isinstance(value, MethodType):
        yield from (value.__self__, value.__func__)
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, dict | list | tuple):
        yield from value.values() if isinstance(value, dict) else value
    elif callable(value) and not isinstance(value, nn.Module | type):
        yield getattr(value, "__dict__", None)
