"""A .tflite file as a runner sees it: one segment for each request, with no node in NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NoReturn

from lowp._cache import Cache
from lowp._graph.model import Model
from lowp._graph.runner import Arrays, Request, Route, Segment
from lowp._graph.session import Outline, require
from lowp._graph.sizes import Shape, Trace
from lowp.tflite._file import File
from lowp.tflite._ports import check_known, describe, integer_products, port
from lowp.tflite._translate import Translation, translate


def _with_symbols(trace: Trace, shape: Shape, signature: Sequence[int | None]) -> Shape:
    """Each size that the signature leaves open becomes a symbol. Inputs share it where their axis and size agree."""
    return tuple(
        size if fixed is not None else trace.symbol(f"axis {axis}={size}", size)
        for axis, (size, fixed) in enumerate(zip(shape, signature, strict=True))
    )


class TfliteFormat:
    def __init__(self, file: File) -> None:
        self._file = file
        self._described: Cache[None, tuple[Translation, bool]] = Cache(1)

    def _declared(self) -> tuple[Translation, bool]:
        return self._described.fetch(None, partial(describe, self._file))

    def outline(self) -> Outline:
        file = self._file
        graph, _ = self._declared()
        return Outline(
            inputs=[port(file, index, graph) for index in file.inputs],
            outputs=[port(file, index, graph) for index in file.outputs],
            names=dict.fromkeys([*graph.tensors, *graph.unknown]),
            lowp_nodes=integer_products(file, graph),
        )

    def translate(self, task: Request, arrays: Arrays) -> Segment:
        names = [declared.name for declared in self._file.free_inputs]
        require(names, arrays)
        graph, trace = self._graph([arrays[name].shape for name in names])
        check_known(self._file, graph, task.wanted)
        inputs = {name: graph.tensors[name] for name in names} | {name: x.before for name, x in graph.states.items()}
        outputs = {name: graph.tensors[name] for name in task.wanted}
        outputs |= {name: x.after for name, x in graph.states.items()}
        first_values = {name: x.first for name, x in graph.states.items()}
        route = Route(tuple(inputs), tuple(outputs), frozenset(names), state=first_values)
        return Segment(route, Model(list(inputs.values()), list(outputs.values()), trace))

    def _graph(self, shapes: Sequence[Shape]) -> tuple[Translation, Trace | None]:
        """Most models only ever meet the shapes that they declare. For any others, the open sizes are symbols."""
        file = self._file
        declared, is_outline = self._declared()
        if not is_outline and shapes == [each.shape for each in file.free_inputs]:
            return declared, None
        trace = Trace()
        signatures = {file.tensors[index].name: file.signatures[index] for index in file.inputs}
        pairs = zip(file.free_inputs, shapes, strict=True)
        symbolic = [_with_symbols(trace, shape, signatures[each.name]) for each, shape in pairs]
        with suppress(ValueError):  # fixed sizes give the plainer message
            return translate(file, symbolic), trace
        try:
            return translate(file, shapes), None
        except ValueError as error:
            raise ValueError(f"feeds of the shapes {list(shapes)} do not suit this model: {error}") from error

    def run_in_numpy(self, node: int, arrays: Arrays | None = None) -> NoReturn:
        raise NotImplementedError("every operator of a .tflite model is native")

    source = run_in_numpy
