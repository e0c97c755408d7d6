"""Writing PTX, the text that NVIDIA's driver compiles for the GPU at hand."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

Register = str
Operand = str | int | Sequence[str]  # a list of registers is a vector

WARP_THREADS = 32
TENSOR_MAP = "tensor map"  # the type of a parameter that describes a matrix to sm_90's copy engine
_REGISTER_TYPES = {"h": "b16", "r": "b32", "d": "b64", "p": "pred"}


class PtxModule(NamedTuple):
    """The text of one kernel, whose name is `run`, and what launching it takes."""

    text: str
    parameters: dict[str, str]  # the type of each, in order
    threads: int
    shared_bytes: int


class PtxKernel(Protocol):
    """A hashable description of one variant of a kernel."""

    def write(self) -> PtxModule: ...


def _register_kind(op: str) -> str:
    """The letter of the register that an instruction writes."""
    name, *modifiers = op.split(".")
    if name == "setp" or modifiers[-1] == "pred":
        return "p"
    result = modifiers[-2] if name == "cvt" else modifiers[-1]
    return "d" if "64" in result or "wide" in modifiers else "h" if result == "b16" else "r"


class Writer:
    """`w(op, *sources)` writes an instruction and gives its new register; `w.do` writes one that makes none."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._parameters: dict[str, str] = {}
        self._count = 0

    def new(self, kind: str = "r") -> Register:
        self._count += 1
        return f"%{kind}{self._count}"

    def do(self, op: str, *operands: Operand, when: Register | None = None) -> None:
        texts = [str(x) if isinstance(x, str | int) else "{" + ", ".join(x) + "}" for x in operands]
        guard = f"@{when} " if when else ""
        self._lines.append(f"{guard}{op} {', '.join(texts)};")

    def __call__(self, op: str, *sources: Operand) -> Register:
        result = self.new(_register_kind(op))
        self.do(op, result, *sources)
        return result

    def zeros(self, count: int) -> list[Register]:
        return [self("mov.b32", 0) for _ in range(count)]

    def load_quad(self, space: str, address: str, when: Register | None = None) -> list[Register]:
        """Four words, which are zeros where `when` is false."""
        words = self.zeros(4) if when else [self.new() for _ in range(4)]
        self.do(f"ld.{space}.v4.b32", words, address, when=when)
        return words

    def parameter(self, name: str, kind: str = "u32") -> Register:
        """Declares a parameter, and gives its value or, for a tensor map, its address."""
        self._parameters[name] = kind
        if kind == TENSOR_MAP:
            return self("cvta.param.u64", self("mov.u64", name))
        return self(f"ld.param.{kind}", f"[{name}]")

    def label(self, name: str) -> None:
        self._lines.append(f"{name}:")

    def module(self, threads: int, shared_bytes: int = 0, *, hopper: bool = False, least_blocks: int = 0) -> PtxModule:
        """`least_blocks` says how many blocks must fit a multiprocessor, in place of the assembler's guess."""
        parameters = [
            f".param .align 64 .b8 {name}[128]" if kind == TENSOR_MAP else f".param .{kind} {name}"
            for name, kind in self._parameters.items()
        ]
        lines = [
            ".version 8.4\n.target sm_90a" if hopper else ".version 7.0\n.target sm_80",
            ".address_size 64",
            ".extern .shared .align 1024 .b8 shared[];",
            f".visible .entry run({', '.join(parameters)})",
            f".reqntid {threads}",
            *([f".minnctapersm {least_blocks}"] if least_blocks else []),
            "{",
            *(f".reg .{kind} %{letter}<{self._count + 1}>;" for letter, kind in _REGISTER_TYPES.items()),
            *self._lines,
            "ret;",
            "}",
        ]
        return PtxModule("\n".join(lines), self._parameters, threads, shared_bytes)
