"""The quantizer through which `from_pretrained` loads a converted model. Importing this registers it."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from lowp.torch._pretrained import METHOD, record_layers, untie
from lowp.torch._replace import empty_layer, extra_attributes, is_plain, leave_fused_paths, swap
from lowp.torch._scheme import Scheme


@register_quantization_config(METHOD)
class LowpConfig(QuantizationConfigMixin):
    """Each of `layers` has `bits`, `block_size` and the `names` that were converted so.

    `as_in_memory` says that the tensors have the model's own names and shapes, and not its publisher's.
    """

    def __init__(self, layers: list[dict[str, Any]], quant_method: Any = METHOD, as_in_memory: bool = False) -> None:
        self.layers, self.quant_method, self.as_in_memory = layers, quant_method, as_in_memory


class _Loading(nn.Module):
    """Holds a layer's place, with a parameter on the meta device for each value that the checkpoint has for it."""

    def __init__(self, original: Any, scheme: Scheme) -> None:
        super().__init__()
        layer = empty_layer(original, scheme)
        vars(layer).update(extra_attributes(original, layer))
        vars(self)["layer"] = layer  # not as a child, since it has no state yet
        for name, (shape, dtype) in layer.entries().items():
            value = torch.empty(shape, dtype=dtype, device="meta")
            self.register_parameter(name, nn.Parameter(value, requires_grad=False))
        # A parent's `_init_weights` may write to these.
        self.weight = torch.empty_like(original.weight, device="meta")
        if original.bias is None:
            self.bias = None
        vars(self).update(extra_attributes(original, self) | {"_is_hf_initialized": True})  # type: ignore[arg-type]


def _moves_prefix(conversion: Any) -> bool:
    """Such a one lets a text model load its part of a larger model's checkpoint."""
    return type(conversion).__name__ == "PrefixChange"  # which early releases of transformers 5 lack


def _find(model: Any, name: str, conversions: list[Any]) -> nn.Module | None:
    """A checkpoint may be of the same model with or without a head."""
    prefix = f"{model.base_model_prefix}."
    moved = [conversion.rename_source_key(name)[0] for conversion in conversions if _moves_prefix(conversion)]
    for candidate in name, prefix + name, name.removeprefix(prefix), *moved:
        try:
            return model.get_submodule(candidate)
        except AttributeError:
            continue
    return None


@register_quantizer(METHOD)
class LowpQuantizer(HfQuantizer):
    requires_calibration = True  # which refuses a float checkpoint
    quantization_config: LowpConfig

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        from transformers.conversion_mapping import get_model_conversion_mapping  # transformers 4 lacks it

        conversions = get_model_conversion_mapping(model)
        self._default_conversions = len(conversions)
        placeholders = set(model._keys_to_ignore_on_load_unexpected or ())
        for group in self.quantization_config.layers:
            scheme = Scheme.checked(group["bits"], group["block_size"])
            for name in group["names"]:
                if (module := _find(model, name, conversions)) is None:
                    continue
                if not is_plain(module):
                    raise ValueError(
                        f"the checkpoint has a lowp layer {name!r}, where this model has a {type(module).__name__}; "
                        "load it with the class that saved it"
                    )
                swap(model, module, _Loading(module, scheme))
                placeholders.add(re.escape(f"{name}.weight") + "$")
        loading = {name: part for name, part in model.named_modules(remove_duplicate=False) if type(part) is _Loading}
        model._keys_to_ignore_on_load_unexpected = placeholders | {
            re.escape(f"{name}.weight") + "$" for name in loading
        }
        untie(model, loading.values())
        return model

    def update_weight_conversions(self, weight_conversions: list[Any], *args: Any, **kwargs: Any) -> list[Any]:
        if not self.quantization_config.as_in_memory:
            return weight_conversions
        from_user = len(weight_conversions) - self._default_conversions  # those of `key_mapping` come first
        return weight_conversions[:from_user] + list(filter(_moves_prefix, weight_conversions[from_user:]))

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        for name in [name for name, module in model.named_modules() if isinstance(module, _Loading)]:
            loading = model.get_submodule(name)
            values = dict(loading.named_parameters())
            for key, value in values.items():
                if not getattr(value, "_is_hf_initialized", False):
                    raise ValueError(f"the checkpoint has no {name}.{key} of shape {tuple(value.shape)}; save it again")
            loading.layer.load({key: value.detach() for key, value in values.items()})
            swap(model, loading, loading.layer.eval())
        leave_fused_paths(model)
        record_layers(model)  # under this model's names, should it be saved again
        return model

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True
