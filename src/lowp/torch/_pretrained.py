"""Making a converted model known to transformers, without importing that: it takes seconds, and is optional."""

from __future__ import annotations

import copy
import importlib
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Collection
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from torch import nn

from lowp.torch._layer import LowpLayer

METHOD = "lowp"
_REGISTRY, _QUANTIZER = "transformers.quantizers.auto", "lowp.torch._quantizer"


def record_layers(model: Any) -> None:
    """Lists the converted layers in the config of each outermost transformers model, for `from_pretrained`."""
    if not _is_pretrained(model):
        for child in model.children():
            record_layers(child)
        return
    groups = defaultdict(list)
    for name, module in model.named_modules():
        if isinstance(module, LowpLayer):
            groups[module._form.scheme].append(name)
    if not groups:
        return
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)  # float models may share this one
    for module in model.modules():
        if id(config := vars(module).get("config")) in copies:
            module.config = copies[id(config)]
    layers = [scheme._asdict() | {"names": names} for scheme, names in groups.items()]
    model.config.quantization_config = {"quant_method": METHOD, "layers": layers}
    untie(model, [module for module in model.modules() if isinstance(module, LowpLayer)])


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
