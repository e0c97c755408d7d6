"""Making a converted model known to transformers, without importing that: it takes seconds, and is optional."""

from __future__ import annotations

import copy
import importlib
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from torch import nn

from lowp.torch._layer import LowpLayer
from lowp.torch._scheme import Scheme

METHOD = "lowp"
_REGISTRY, _QUANTIZER = "transformers.quantizers.auto", "lowp.torch._quantizer"


def record_layers(model: nn.Module) -> None:
    """Makes each transformers model in `model` save a checkpoint that `from_pretrained` restores, or else refuses."""
    layers = [module for module in model.modules() if isinstance(module, LowpLayer)]
    # A mere part of a transformers model has no config, but may be saved with the rest.
    if any(_is_from_transformers(module) for module in model.modules()):
        for layer in layers:
            layer.saves_placeholder = True
    _record_parts(model, [])
    untie(model, layers)


def _record_parts(module: Any, outer_configs: list[Any]) -> None:
    """A part that shares an outer model's config is described by it. One with its own may be saved alone."""
    if _is_pretrained(module):
        is_described = any(module.config is config for config in outer_configs)
        if not is_described and (groups := _names_by_scheme(module)):
            if not any(module.config is part for config in outer_configs for part in _parts_of(config)):
                _copy_config(module)
            layers = [scheme._asdict() | {"names": names} for scheme, names in groups.items()]
            module.config.quantization_config = {"quant_method": METHOD, "layers": layers, "as_in_memory": True}
            outer_configs, is_described = [*outer_configs, module.config], True
        if is_described:
            # transformers would fuse, split and permute tensors into a publisher's layout, which codes do not survive.
            module._weight_conversions = []
    for child in module.children():
        _record_parts(child, outer_configs)


def _names_by_scheme(model: nn.Module) -> dict[Scheme, list[str]]:
    groups = defaultdict(list)
    for name, module in model.named_modules():
        if isinstance(module, LowpLayer):
            groups[module._form.scheme].append(name)
    return groups


def _parts_of(config: Any) -> Iterator[Any]:
    for name in getattr(config, "sub_configs", ()):
        if (part := getattr(config, name, None)) is not None:
            yield part
            yield from _parts_of(part)


def _copy_config(model: Any) -> None:
    """Float models may share the one that it has."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in model.modules():
        if id(config := vars(module).get("config")) in copies:
            module.config = copies[id(config)]


def _is_from_transformers(module: nn.Module) -> bool:
    return any(base.__module__.startswith(("transformers.", "transformers_modules.")) for base in type(module).__mro__)


def _is_pretrained(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def untie(model: Any, layers: Collection[nn.Module]) -> None:
    """These layers have weights of their own, which `tie_weights` must leave alone."""
    for part in filter(_is_pretrained, model.modules()):
        if ties := getattr(part, "all_tied_weights_keys", None):
            names = {name for name, module in part.named_modules(remove_duplicate=False) if module in layers}
            kept = {a: b for a, b in ties.items() if names.isdisjoint(key.rpartition(".")[0] for key in (a, b))}
            if kept != ties:
                part.all_tied_weights_keys, part._tied_weights_keys = kept, dict(kept)


class _AfterRegistry:
    """An import hook that adds lowp's quantizer as soon as transformers has loaded its registry."""

    _is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _REGISTRY or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None:
            spec.loader = copy.copy(spec.loader)  # a zip file's is shared by all of its modules
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _register()

            spec.loader.exec_module = execute_and_register
        return spec


def _register() -> None:
    if hasattr(sys.modules[_REGISTRY], "register_quantizer"):  # an old transformers must still import
        importlib.import_module(_QUANTIZER)


def register_with_transformers() -> None:
    if _REGISTRY in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _AfterRegistry())
