"""The operators that torch.compile and torch.export record. Their arguments are an engine's: see `_engines`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowp.torch._arrays import as_array
from lowp.torch._engines import Engine, Form, dequantize, unpack
from lowp.torch._scheme import Codes
from lowp.torch._team import team_of

NO_DERIVATIVES = (
    "a model from lowp.torch.convert is for inference only, and has no backward pass or forward-mode derivative; "
    "train or differentiate the original model, then convert it again"
)


class _Built(NamedTuple):
    """An engine, and what shows whether a call's arguments are still those that it was built from."""

    engine: Engine
    stamp: tuple[Any, ...]
    data: Tensor | None  # a copy, where torch counts no writes


def tensors_of(engine: Engine, form: str) -> tuple[Tensor, Tensor]:
    """`data` and `terms`, sharing the engine's memory. Both hold integers, so that `model.half()` passes them by."""
    with torch.inference_mode(False):
        data, terms = torch.from_numpy(engine.data), torch.from_numpy(engine.terms.view("int32"))
    _remember(engine, data, terms, form)
    return data, terms


def values_of(data: Tensor, terms: Tensor, form: Form) -> Codes:
    if terms.dtype is not torch.int32 or data.is_floating_point():
        raise TypeError(
            f"a lowp layer's buffers hold packed bits, but were cast to {terms.dtype}; "
            "load the program again, and use .to(dtype) in place of .type(dtype)"
        )
    return unpack(form, as_array(data), as_array(terms).view("float32"))


def _stamp(data: Tensor, terms: Tensor, form: str) -> tuple[Any, ...]:
    writes = None if data.is_inference() else data._version
    return form, data.data_ptr(), writes, as_array(terms).tobytes()


def _remember(engine: Engine, data: Tensor, terms: Tensor, form: str) -> None:
    """A storage's Python object lasts as long as its memory, whichever tensors view it."""
    copy = data.clone() if data.is_inference() else None
    vars(data.untyped_storage())["_lowp_built"] = _Built(engine, _stamp(data, terms, form), copy)


def _are_equal(first: Tensor, second: Tensor) -> bool:
    """Eight bytes at a time where it can, since this reads all of a layer's weights."""
    if first.is_contiguous() and first.nbytes % 8 == 0 and first.storage_offset() == 0:
        first, second = (tensor.view(-1).view(torch.int64) for tensor in (first, second))
    return torch.equal(first, second)


def _engine_of(data: Tensor, terms: Tensor, form: str) -> Engine:
    built: _Built | None = getattr(data.untyped_storage(), "_lowp_built", None)
    if built and built.stamp == _stamp(data, terms, form) and (built.data is None or _are_equal(data, built.data)):
        return built.engine
    # An exported program was loaded or copied, or the buffers were written to.
    parsed = Form.parse(form)
    engine = Engine(parsed, values_of(data, terms, parsed))
    _remember(engine, data, terms, form)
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
    return torch.from_numpy(dequantize(parsed, values_of(data, terms, parsed)).copy())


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
