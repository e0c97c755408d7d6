"""From a session to the two files."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lowp._cpu.isa.base import Isa
from lowp._cpu.llvm import jit
from lowp._cpu.llvm.ir import Module
from lowp._cpu.program import Code, Machine
from lowp._cpu.sizes import CACHE_LINE, round_up
from lowp._export.driver import DATA_SYMBOL, Driver, ExportedModel, StateVariable
from lowp._export.graph import FixedGraph
from lowp._export.header import header
from lowp._export.interface import CInterface
from lowp._export.tables import Data, Large, Tables
from lowp._export.targets import ExportTarget
from lowp._float_mode import in_default_float_mode


class Exported(NamedTuple):
    object_file: bytes
    header: str
    interface: CInterface


def _place_variables(first_values: Sequence[np.ndarray], data: Data) -> tuple[list[StateVariable], int]:
    """The variables, one after another, and the bytes that they take."""
    variables = []
    end = 0
    for content in (value.tobytes() for value in first_values):
        is_uniform = content == content[:1] * len(content)
        fill = int.from_bytes(content[:1]) if is_uniform else None
        first_at = 0 if is_uniform else data.add(content)
        variables.append(StateVariable(end, len(content), fill, first_at))
        end += round_up(len(content), CACHE_LINE)
    return variables, end


class _Kernels:
    """The modules that the steps call. Those whose code turns out equal are kept once."""

    def __init__(self) -> None:
        self.parts: dict[tuple[str, tuple[str, ...]], jit.ObjectPart] = {}
        self._by_code: dict[Code, jit.ObjectPart] = {}

    def symbol(self, code: Code, function: str) -> str:
        if code not in self._by_code:
            module = Module()
            code.generator(module, code.subject, *code.variant)
            part = jit.ObjectPart(module, code.subject, f"lowp.{len(self.parts)}.")
            self._by_code[code] = self.parts.setdefault((module.text(""), code.subject.features), part)
        return self._by_code[code].prefix + function


@in_default_float_mode
def build(graph: FixedGraph, target: ExportTarget, name: str, threads: int, model_name: str) -> Exported:
    """One plan is for a single thread, and another on the same weights is for up to `threads`."""
    tables = Tables(len(graph.outputs) + len(graph.inputs) + len(graph.first_values))
    alone, together = (tables.add(graph.plan(target.kernel, Machine(count, target.l2_bytes))) for count in (1, threads))
    variables, state_bytes = _place_variables(graph.first_values, tables.data)
    interface = CInterface(name, state_bytes, alone, together)

    kernels = _Kernels()
    slots = {slot: x.number if isinstance(x, Large) else kernels.symbol(*x) for x, slot in tables.slots.items()}
    data = tables.data.bytes
    digest = hashlib.sha256(data)
    digest.update(repr((name, target.kernel.name, variables)).encode())
    stamp = int.from_bytes(digest.digest()[:8], "little") | 1
    driver = Driver(interface, ExportedModel(len(graph.inputs), len(graph.outputs), variables, slots, stamp), target)

    # LLVM would take the weights only as text, so it is given a marker and zeros, which they then replace.
    # Being `externally_initialized` keeps it from folding those zeros into the code.
    marker = hashlib.sha256(digest.digest()).hexdigest()
    head, rest = f"[{len(marker)} x i8]", f"[{max(len(data) - len(marker), 0)} x i8]"
    driver.module.declarations[DATA_SYMBOL] = (
        f"@{DATA_SYMBOL} = internal externally_initialized constant <{{{head}, {rest}}}> "
        f'<{{{head} c"{marker}", {rest} zeroinitializer}}>, align {CACHE_LINE}'
    )
    parts = [jit.ObjectPart(driver.module, Isa()), *kernels.parts.values()]
    compiled = jit.object_file(parts, interface.symbols, target.for_llvm)
    blank = memoryview(compiled)
    start = compiled.index(marker.encode())
    object_file = b"".join([blank[:start], data, blank[start + len(data) :]])
    return Exported(object_file, header(interface, target, model_name, graph.inputs, graph.outputs), interface)
