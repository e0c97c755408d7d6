"""A thin layer over LLVM's text IR: typed values with operators, and control flow as `with` blocks.

Integers are signed and wrap (never `nsw`), floats round at each step (no fast-math flags), pointers
count bytes, and no access assumes alignment. A Python number takes the type of the value beside it,
and a scalar beside a vector is repeated across it.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, TypeAlias


@dataclass(frozen=True)
class Type:
    kind: str  # "i", "f" or "p"
    bits: int
    lanes: int = 0  # 0 for a scalar

    def __mul__(self, lanes: int) -> Type:
        return _type(self.kind, self.bits, lanes)

    @property
    def size(self) -> int:
        return self.bits * max(self.lanes, 1) // 8

    @property
    def suffix(self) -> str:
        """How an overloaded intrinsic's name spells this type."""
        return f"{f'v{self.lanes}' if self.lanes else ''}{self.kind}{self.bits}"

    @cached_property
    def text(self) -> str:
        scalar = {"i": f"i{self.bits}", "f": "float" if self.bits == 32 else "double", "p": "ptr"}[self.kind]
        return f"<{self.lanes} x {scalar}>" if self.lanes else scalar


_type = cache(Type)  # so that each one's text is made once
BOOL, I8, I16, I32, I64 = (_type("i", bits, 0) for bits in (1, 8, 16, 32, 64))
F32 = _type("f", 32, 0)
F64 = _type("f", 64, 0)
PTR = _type("p", 64, 0)

Operand: TypeAlias = "Value | int | float"


def _operator(integer: str, real: str = "", reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        x, y = self.code.unify(other, self) if reflected else self.code.unify(self, other)
        name = real if x.type.kind == "f" else integer
        result = BOOL * x.type.lanes if "cmp" in name else x.type
        return self.code.emit(result, f"{name} {x.typed}, {y.text}")

    return apply


class Value:
    def __init__(self, code: Function, type: Type, text: str) -> None:
        self.code = code
        self.type = type
        self._text = text

    @property
    def text(self) -> str:
        return self._text

    @property
    def typed(self) -> str:
        return f"{self.type.text} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("a generated value is not known yet: branch on it with code.when")

    def __add__(self, other: Operand) -> Value:
        if self.type == PTR:
            return self.code.emit(PTR, f"getelementptr i8, {self.typed}, {self.code.value(other, I64).typed}")
        return self._add(other)

    _add = __radd__ = _operator("add", "fadd")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", reflected=True)
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __truediv__ = _operator("", "fdiv")
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")  # for values that are not negative
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", reflected=True)
    __rshift__, shift_in_zeros = _operator("ashr"), _operator("lshr")
    __lt__, __le__ = _operator("icmp slt", "fcmp olt"), _operator("icmp sle", "fcmp ole")
    __gt__, __ge__ = _operator("icmp sgt", "fcmp ogt"), _operator("icmp sge", "fcmp oge")
    _equal = _operator("icmp eq", "fcmp oeq")
    _unequal = _operator("icmp ne", "fcmp une")

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return self._equal(other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return self._unequal(other)

    def __neg__(self) -> Value:
        return 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        x, y = self.code.unify(if_true, if_false)
        return self.code.emit(x.type, f"select {self.typed}, {x.typed}, {y.typed}")

    def min(self, bound: Operand) -> Value:
        """The lesser value; a NaN stays."""
        return (self > bound).select(bound, self) if self.type.kind == "f" else self.intrinsic("smin", bound)

    def max(self, bound: Operand) -> Value:
        return (self < bound).select(bound, self) if self.type.kind == "f" else self.intrinsic("smax", bound)

    def clip(self, low: Operand, high: Operand) -> Value:
        return self.max(low).min(high)

    def parts(self, size: Operand) -> Value:
        """How many parts of `size` cover this many."""
        return (self + (size - 1)) // size

    def round_up(self, unit: int) -> Value:
        """To a multiple of a power of two."""
        return (self + (unit - 1)) & -unit

    def intrinsic(self, name: str, other: Operand) -> Value:
        x, y = self.code.unify(self, other)
        return self.code.call(f"llvm.{name}.{x.type.suffix}", x.type, x, y)

    def reduce(self, name: str) -> Value:
        return self.code.call(f"llvm.vector.reduce.{name}.{self.type.suffix}", self.type * 0, self)

    def to(self, element: Type, signed: bool = True) -> Value:
        """Each lane converted to another number type."""
        source, target = self.type, element * self.type.lanes
        if source == target:
            return self
        grows = target.bits > source.bits
        name = {
            "ii": ("sext" if signed else "zext") if grows else "trunc",
            "ff": "fpext" if grows else "fptrunc",
            "if": "sitofp",
            "fi": "fptosi",
            "pi": "ptrtoint",
        }[source.kind + target.kind]
        return self.code.emit(target, f"{name} {self.typed} to {target.text}")

    def view(self, element: Type) -> Value:
        """The same bits, as however many lanes of `element` they fill."""
        lanes = self.type.size // element.size
        target = element * (lanes if self.type.lanes or lanes > 1 else 0)
        return self if target == self.type else self.code.emit(target, f"bitcast {self.typed} to {target.text}")

    def splat(self, lanes: int) -> Value:
        vector = self.type * lanes
        return self.code.emit(vector, f"insertelement {vector.text} poison, {self.typed}, i32 0").shuffle([0] * lanes)

    def shuffle(self, order: Sequence[int], other: Value | None = None) -> Value:
        """The lanes at `order`, counting on into `other`."""
        second = f"{self.type.text} poison" if other is None else other.typed
        indices = self.code.constant(I32, order)
        return self.code.emit(self.type * len(order), f"shufflevector {self.typed}, {second}, {indices.typed}")

    def __getitem__(self, lanes: int | slice | Value) -> Value:
        if isinstance(lanes, slice):
            return self.shuffle(range(self.type.lanes)[lanes])
        return self.code.emit(self.type * 0, f"extractelement {self.typed}, {self.code.value(lanes, I32).typed}")

    def split(self, lanes: int) -> list[Value]:
        return [self[first : first + lanes] for first in range(0, self.type.lanes, lanes)]

    def opaque(self) -> Value:
        """The same value in a register, with its origin hidden, so that LLVM cannot regroup the work around it."""
        return self.code.assembly("", "=v,0" if self.type.lanes else "=r,0", self.type, self)

    def load(self, type: Type, constant: bool = False) -> Value:
        """What this pointer addresses; `constant` promises that it never changes, so the load can move."""
        note = ", !invariant.load !{}" if constant else ""
        return self.code.emit(type, f"load {type.text}, {self.typed}, align 1{note}")

    def load_lanes(self, type: Type, wanted: Value) -> Value:
        """Loads the `wanted` lanes, and touches no others, which are 0."""
        alignment, zeros = self.code.value(1, I32), self.code.value(0, type)
        return self.code.call(f"llvm.masked.load.{type.suffix}.p0", type, self, alignment, wanted, zeros)

    def store(self, value: Value) -> None:
        self.code.write(f"store {value.typed}, {self.typed}, align 1")

    def store_where(self, value: Value, wanted: Value) -> None:
        """Stores the `wanted` lanes, and touches no others."""
        self.code.call(f"llvm.masked.store.{value.type.suffix}.p0", None, value, self, self.code.value(1, I32), wanted)

    def prefetch(self, level: int = 1) -> None:
        """Asks for this address's cache line. It is a hint, which reads nothing and cannot fault."""
        self.code.call("llvm.prefetch.p0", None, self, *(self.code.value(flag, I32) for flag in (0, 4 - level, 1)))

    # Atomics act on one aligned 64-bit word, and are all sequentially consistent.

    def atomic_load(self) -> Value:
        return self.code.emit(I64, f"load atomic i64, {self.typed} seq_cst, align 8")

    def atomic(self, operation: str, operand: Operand) -> Value:
        """Applies "add" or "xchg", and gives the value from before."""
        value = self.code.value(operand, I64)
        return self.code.emit(value.type, f"atomicrmw {operation} {self.typed}, {value.typed} seq_cst")

    def atomic_replace(self, old: Operand, new: Operand) -> Value:
        """Whether the word held `old`, and so now holds `new`."""
        words = ", ".join(self.code.value(word).typed for word in (old, new))
        pair = self.code.emit(I64, f"cmpxchg {self.typed}, {words} seq_cst seq_cst")
        return self.code.emit(BOOL, f"extractvalue {{i64, i1}} {pair.text}, 1")


class Variable(Value):
    """A value that can be set again; each use reads its latest. LLVM keeps it in a register."""

    @property
    def text(self) -> str:
        return self.code.emit(self.type, f"load {self.type.text}, ptr {self._text}").text

    def get(self) -> Value:
        """Its value now, unaffected by later changes."""
        return Value(self.code, self.type, self.text)

    def set(self, value: Operand) -> None:
        self.code.write(f"store {self.code.value(value, self.type).typed}, ptr {self._text}")


def _literal(type: Type, number: float) -> str:
    if type.kind == "p":
        return "null"
    if type.kind == "f":
        exact = struct.unpack("f", struct.pack("f", number))[0] if type.bits == 32 else number
        return f"0x{struct.pack('>d', exact).hex()}"
    half = 1 << type.bits - 1
    return str((int(number) + half) % (2 * half) - half)


class Function:
    """One function being written. `Signature.define` makes these."""

    def __init__(self, module: Module, name: str, parameters: Mapping[str, Type], result: Type | None) -> None:
        self.module = module
        self.name = name
        self.result = result
        self.arguments = {name: Value(self, type, f"%{name}.in") for name, type in parameters.items()}
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def _fresh(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def write(self, line: str) -> None:
        self._lines.append(line)

    def emit(self, type: Type, instruction: str) -> Value:
        name = f"%v{len(self._lines)}"
        self._lines.append(f"{name} = {instruction}")
        return Value(self, type, name)

    def value(self, operand: Operand | Function, type: Type = I64) -> Value:
        """`operand` as a value: a number becomes a `type`, and a scalar fills a vector `type`."""
        if isinstance(operand, Function):
            return Value(self, PTR, f"@{operand.name}")
        if isinstance(operand, Value):
            return operand.splat(type.lanes) if type.lanes and not operand.type.lanes else operand
        literal = _literal(type, operand)
        return Value(self, type, f"splat ({(type * 0).text} {literal})" if type.lanes else literal)

    def constant(self, element: Type, numbers: Sequence[int]) -> Value:
        lanes = ", ".join(f"{element.text} {number}" for number in numbers)
        return Value(self, element * len(numbers), f"<{lanes}>")

    def unify(self, x: Operand, y: Operand) -> tuple[Value, Value]:
        type = x.type if isinstance(x, Value) else I64
        if isinstance(y, Value) and (y.type.lanes > type.lanes or not isinstance(x, Value)):
            type = y.type
        return self.value(x, type), self.value(y, type)

    def stack(self, size: int) -> Value:
        name = self._fresh("%stack")
        self._allocations.append(f"{name} = alloca [{size} x i8], align 64")
        return Value(self, PTR, name)

    def variable(self, initial: Operand, type: Type = I64) -> Variable:
        value = self.value(initial, type)
        name = self._fresh("%variable")
        self._allocations.append(f"{name} = alloca {value.type.text}")
        variable = Variable(self, value.type, name)
        variable.set(value)
        return variable

    def call(self, target: str | Function | Value, result: Type | None, *operands: Operand | Function) -> Any:
        """Calls an intrinsic or outside symbol by name, a function of this module, or a pointer."""
        values = [self.value(operand) for operand in operands]
        returned = result.text if result else "void"
        if isinstance(target, str):
            parameters = ", ".join(value.type.text for value in values)
            declaration = f"declare {returned} @{target}({parameters})"
            if self.module.declarations.setdefault(target, declaration) != declaration:
                raise TypeError(f"{target} is called with two signatures; the second is `{declaration}`")
        callee = f"@{target}" if isinstance(target, str) else self.value(target).text
        instruction = f"call {returned} {callee}({', '.join(value.typed for value in values)})"
        return self.emit(result, instruction) if result else self.write(instruction)

    def assembly(self, template: str, constraints: str = "", result: Type | None = None, *operands: Value) -> Any:
        """Inline assembly, which LLVM neither drops nor reorders."""
        arguments = ", ".join(operand.typed for operand in operands)
        instruction = (
            f'call {result.text if result else "void"} asm sideeffect "{template}", "{constraints}"({arguments})'
        )
        return self.emit(result, instruction) if result else self.write(instruction)

    def system_register(self, name: str) -> Value:
        """Inline assembly would do, but llvmlite can parse none for a target other than the host."""
        reader = "llvm.read_volatile_register.i64"
        self.module.declarations[reader] = f"declare i64 @{reader}(metadata)"
        return self.emit(I64, f'call i64 @{reader}(metadata !{{!"{name}"}})')

    def leave(self, value: Operand = 0) -> None:
        self.write(f"ret {self.value(value, self.result).typed}" if self.result else "ret void")
        self.write(f"{self._fresh('unreached')}:")

    def _fork(self, condition: Value, if_true: str, if_false: str) -> None:
        self.write(f"br {condition.typed}, label %{if_true}, label %{if_false}")

    @contextmanager
    def _block(self, label: str, then: str, opens_next: bool = True) -> Iterator[None]:
        self.write(f"{label}:")
        yield
        self.write(f"br label %{then}")
        if opens_next:
            self.write(f"{then}:")

    def when(self, condition: Value) -> AbstractContextManager[None]:
        body, after = self._fresh("when"), self._fresh("after")
        self._fork(condition, body, after)
        return self._block(body, after)

    def either(self, condition: Value) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        """Blocks for true and for false. Enter both, in that order, with nothing between them."""
        yes = self._fresh("yes")
        no = self._fresh("no")
        after = self._fresh("after")
        self._fork(condition, yes, no)
        return self._block(yes, after, opens_next=False), self._block(no, after)

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """Like `for index in range(start, stop, step)`, with a positive step."""
        index = self.variable(start)
        body, after = self._fresh("loop"), self._fresh("after")
        self._fork(index < stop, body, after)
        self.write(f"{body}:")
        current = index.get()
        yield current
        index.set(current + step)
        self._fork(index < stop, body, after)
        self.write(f"{after}:")

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """An endless loop. It gives a function that leaves the loop if its argument is true."""
        body, after = self._fresh("repeat"), self._fresh("after")

        def stop_if(condition: Value) -> None:
            rest = self._fresh("rest")
            self._fork(condition, after, rest)
            self.write(f"{rest}:")

        self.write(f"br label %{body}")
        with self._block(body, body, opens_next=False):
            yield stop_if
        self.write(f"{after}:")

    def __str__(self) -> str:
        parameters = ", ".join(argument.typed for argument in self.arguments.values())
        head = f"define {self.result.text if self.result else 'void'} @{self.name}({parameters}) #0 {{"
        return "\n".join([head, *self._allocations, *self._lines, "unreachable" if self.result else "ret void", "}"])


class Module:
    """Functions that are compiled together."""

    def __init__(self) -> None:
        self.functions: list[Function] = []
        self.declarations: dict[str, str] = {}

    def text(self, attributes: str) -> str:
        parts = [*map(str, self.functions), *self.declarations.values(), f"attributes #0 = {{ {attributes} }}"]
        return "\n".join(parts)


def vector_of(scalars: Sequence[Value]) -> Value:
    code, type = scalars[0].code, scalars[0].type * len(scalars)
    vector = Value(code, type, "poison")
    for lane, scalar in enumerate(scalars):
        vector = code.emit(type, f"insertelement {vector.typed}, {scalar.typed}, i32 {lane}")
    return vector


def concatenate(vectors: Sequence[Value]) -> Value:
    """Vectors of one type, end to end."""
    lanes = len(vectors) * vectors[0].type.lanes
    while len(vectors) > 1:
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [x.shuffle(range(2 * x.type.lanes), y) for x, y in pairs]
    return vectors[0] if vectors[0].type.lanes == lanes else vectors[0][:lanes]


def interleave(vectors: Sequence[Value], span: int = 0) -> list[Value]:
    """A transpose of 2**n vectors: read end to end, the result is each one's lane 0, then each one's lane 1...

    With `span`, each run of that many lanes is treated as a vector of its own, which x86 does faster.
    """
    lanes, half = vectors[0].type.lanes, len(vectors) // 2
    span = span or lanes
    orders = [
        [run + side + lane // 2 + lane % 2 * lanes for run in range(0, lanes, span) for lane in range(span)]
        for side in (0, span // 2)
    ]
    for _ in range(half.bit_length()):
        vectors = [x.shuffle(order, y) for x, y in zip(vectors[:half], vectors[half:], strict=True) for order in orders]
    return list(vectors)
