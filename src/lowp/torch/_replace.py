"""Which modules a lowp layer can stand in for, and putting one in their place."""

from __future__ import annotations

import sys
from typing import Any

from torch import nn

from lowp.torch._convolution import LowpConv
from lowp.torch._layer import LowpLayer
from lowp.torch._linear import LowpLinear
from lowp.torch._scheme import Scheme

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d)
# A subclass that defines only these computes what its base class does.
_HARMLESS_OVERRIDES = {"__init__", "__repr__", "extra_repr", "reset_parameters", "__dict__", "__weakref__"}


def is_plain(module: nn.Module) -> bool:
    """Whether `module` is a linear layer or a convolution, with nothing added that a replacement would lose."""
    # A model can hold a Conv1D only if transformers has been imported.
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", nn.Linear)
    base = next((base for base in (nn.Linear, conv1d, *CONVOLUTIONS) if isinstance(module, base)), None)
    if base is None:
        return False
    added = [vars(subclass) for subclass in type(module).__mro__ if subclass not in base.__mro__]
    methods = {name for members in added for name, member in members.items() if hasattr(member, "__get__")}
    return (
        methods <= _HARMLESS_OVERRIDES
        and not vars(module).keys() & {"forward", "_conv_forward"}
        and module._parameters.keys() <= {"weight", "bias"}
        and not (module._buffers or module._modules or module._forward_hooks or module._forward_pre_hooks)
    )


def empty_layer(module: nn.Module, scheme: Scheme) -> LowpLayer:
    return LowpConv(module) if isinstance(module, CONVOLUTIONS) else LowpLinear(module, scheme)


def extra_attributes(module: nn.Module, layer: LowpLayer) -> dict[str, Any]:
    """Those that `layer` lacks. A parent may read them: Conv1D's `nf`, for one."""
    return {name: value for name, value in vars(module).items() if not hasattr(layer, name)}


def swap(model: nn.Module, old: nn.Module, new: nn.Module) -> None:
    """Under each of its names."""
    for parent in list(model.modules()):
        parent._modules.update({name: new for name, child in parent._modules.items() if child is old})


def leave_fused_paths(model: nn.Module) -> None:
    """Compiled, an encoder layer would hand dequantized weights to its fused float operator."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer) and any(isinstance(m, LowpLayer) for m in module.children()):
            module.activation_relu_or_gelu = 0
