"""The operators that torch.compile and torch.export record. Their arguments are an engine's: see `_engines`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lowp.torch._arrays import as_array
from lowp.torch._engines import Engine, Form, dequantize, unpack
from lowp.torch._team import team_of

NO_DERIVATIVES = (
    "a model from lowp.torch.convert is for inference only, and has no backward pass or forward-mode derivative; "
    "train or differentiate the original model, then convert it again"
)


def tensors_of(engine: Engine) -> tuple[Tensor, Tensor]:
    """`data` and `terms`, sharing the engine's memory. Both hold integers, so that `model.half()` passes them by."""
    with torch.inference_mode(False):
        data, terms = torch.from_numpy(engine.data), torch.from_numpy(engine.terms.view("int32"))
    _remember(data, engine)
    return data, terms


def _writes(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _remember(data: Tensor, engine: Engine) -> None:
    """A storage's Python object lasts as long as its memory, whichever tensors view it."""
    vars(data.untyped_storage())["_lowp_engine"] = engine, _writes(data)


def _engine_of(data: Tensor, terms: Tensor, form: str) -> Engine:
    engine, writes = getattr(data.untyped_storage(), "_lowp_engine", (None, None))
    if engine is None or writes != _writes(data):  # an exported program was loaded or copied
        parsed = Form.parse(form)
        engine = Engine(parsed, unpack(parsed, as_array(data), as_array(terms).view("float32")))
        _remember(data, engine)
    return engine


def _layer(x: Tensor, data: Tensor, terms: Tensor, form: str) -> Tensor:
    return torch.from_numpy(_engine_of(data, terms, form).run(as_array(x), team_of(torch.get_num_threads())))


def _layer_shape(x: Tensor, data: Tensor, terms: Tensor, form: str) -> Tensor:
    parsed, leading = Form.parse(form), list(x.shape[:-1])
    if parsed.window:
        leading[1:] = (parsed.window.outputs(axis, x.shape[1 + axis]) for axis in (0, 1))
    return x.new_empty((*leading, parsed.shape[0]), dtype=torch.float32)


def _weight(data: Tensor, terms: Tensor, form: str) -> Tensor:
    parsed = Form.parse(form)
    return torch.from_numpy(dequantize(parsed, unpack(parsed, as_array(data), as_array(terms).view("float32"))).copy())


def _weight_shape(data: Tensor, terms: Tensor, form: str) -> Tensor:
    return data.new_empty(Form.parse(form).shape, dtype=torch.float32)


def _refuse(gradient: Tensor, shape: list[int]) -> Tensor:
    raise RuntimeError(NO_DERIVATIVES)


def _note_input(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shape = inputs[0].shape


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The compiler traces this whether or not it will be used, so it must fail only when it runs."""
    return torch.ops.lowp.refuse_backward(gradient, ctx.shape), None, None, None


# `custom_op` would add several Python calls to each use. So does an autograd kernel, which only `layer.tracked` has.
_library = torch.library.Library("lowp", "DEF")  # type: ignore[no-untyped-call]
for _name, _arguments, _compute, _shape in (
    ("layer", "Tensor x, Tensor data, Tensor terms, str form", _layer, _layer_shape),
    ("layer.tracked", "Tensor x, Tensor data, Tensor terms, str form", _layer, _layer_shape),
    ("weight", "Tensor data, Tensor terms, str form", _weight, _weight_shape),
    ("refuse_backward", "Tensor gradient, SymInt[] shape", _refuse, lambda gradient, shape: gradient.new_empty(shape)),
):
    _library.define(f"{_name}({_arguments}) -> Tensor")  # type: ignore[no-untyped-call]
    _library.impl(_name, _compute, "CPU")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"lowp::{_name}", _shape, lib=_library)
torch.library.register_autograd("lowp::layer.tracked", _backward, setup_context=_note_input, lib=_library)
