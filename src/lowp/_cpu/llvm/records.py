"""Named, checked records and function signatures, each declared once as a class of annotations."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Collection
from typing import Any, ClassVar, Self, TypeAlias

from lowp._cpu.llvm.ir import I64, PTR, Function, Module, Operand, Type, Value

Integer: TypeAlias = Value
Pointer: TypeAlias = Value
WORD = 8

Kind: TypeAlias = "Type | type[Record] | type[Signature]"


def _declared(cls: type) -> dict[str, Any]:
    scope = vars(sys.modules[cls.__module__]) | {"Integer": I64, "Pointer": PTR, "Any": PTR}
    return {name: scope[text] for name, text in inspect.get_annotations(cls).items()}


def _check_names(owner: type, given: Collection[str], known: Collection[str], needs_all: bool = True) -> None:
    faults = [f"has no {name}" for name in given if name not in known]
    faults += [f"needs {name}" for name in known if needs_all and name not in given]
    if faults:
        raise TypeError(f"{owner.__name__} {' and '.join(faults)}")


def _is_record(kind: Kind) -> bool:
    return isinstance(kind, type) and issubclass(kind, Record)


def _typed(value: Value, kind: Kind) -> Any:
    return value if isinstance(kind, Type) else kind.at(value)


def _checked(code: Function, name: str, given: Any, kind: Kind) -> Value:
    """`given` as a value, if it is of this `kind`."""
    if isinstance(kind, Type):
        value = code.value(given, kind) if isinstance(given, Value | int) else None
        if value is not None and value.type == kind:
            return value
    elif isinstance(given, kind):
        return code.value(given.pointer)
    wanted, found = (x.text if isinstance(x, Type) else x.__name__ for x in (kind, getattr(given, "type", type(given))))
    raise TypeError(f"{name} must be {wanted}, not {found}")


class _Field:
    def __init__(self, offset: int, kind: Kind) -> None:
        self.offset = offset
        self.kind = kind
        self.is_record = _is_record(kind)

    def __get__(self, record: Record, owner: type) -> Any:
        place = record.pointer + self.offset
        if self.is_record:
            return _typed(place, self.kind)
        return _typed(place.load(I64 if self.kind is I64 else PTR, not record.mutable), self.kind)


class Record:
    """64-bit words that Python and generated code share.

    A field is an `Integer`, a `Pointer`, a `Signature` (the address of such a function) or another record, in line.
    `Name(**values)` is the data, which must set every field. `Name.at(pointer)` is generated code's view of it.
    A subclass adds fields after those of its base.
    """

    fields: ClassVar[dict[str, _Field]] = {}
    kinds: ClassVar[list[Kind]] = []  # of each word
    mutable: ClassVar[bool]
    size: ClassVar[int]
    words: list[Any]
    pointer: Value

    def __init_subclass__(cls, mutable: bool = False, padded_to: int = 0) -> None:
        cls.fields, cls.kinds = dict(cls.fields), list(cls.kinds)
        for name, kind in _declared(cls).items():
            if name in cls.fields or hasattr(Record, name) or name in inspect.get_annotations(Record):
                raise TypeError(f"{cls.__name__} already uses the name {name}")
            cls.fields[name] = field = _Field(WORD * len(cls.kinds), kind)
            cls.kinds += kind.kinds if field.is_record else [kind]
            setattr(cls, name, field)
        cls.mutable, cls.size = mutable, max(WORD * len(cls.kinds), padded_to)

    def __init__(self, **values: Any) -> None:
        if values.keys() != self.fields.keys():
            _check_names(type(self), values, self.fields)
        words = self.__dict__["words"] = []
        for name, field in self.fields.items():
            value = values[name]
            if not field.is_record:
                words.append(value)
            elif isinstance(value, Record) and type(value) is field.kind:
                words += value.words
            else:
                raise TypeError(f"{type(self).__name__}'s {name} must be a record of its own type, not {value!r}")

    @classmethod
    def at(cls, pointer: Value, index: Operand | None = None) -> Self:
        """The record at `pointer`, or the one at `index` in a table there."""
        view = cls.__new__(cls)
        view.__dict__["pointer"] = pointer if index is None else pointer + index * cls.size
        return view

    @classmethod
    def local(cls, code: Function, **values: Any) -> Self:
        """A new record on the stack."""
        _check_names(cls, values, cls.fields)
        view = cls.at(code.stack(cls.size))
        view.set(**values)
        return view

    @classmethod
    def offset(cls, name: str) -> int:
        return cls.fields[name].offset

    def address(self, name: str) -> Value:
        return self.pointer + self.offset(name)

    def set(self, **values: Any) -> None:
        _check_names(type(self), values, self.fields, needs_all=False)
        if not self.mutable:
            raise TypeError(f"{type(self).__name__} is not mutable")
        for name, value in values.items():
            self.address(name).store(_checked(self.pointer.code, name, value, self.fields[name].kind))

    def __setattr__(self, name: str, value: Any) -> None:
        self.set(**{name: value})


class Signature:
    """A native function's parameters. One that is a `Record` or a `Signature` is passed by its address.

    `Name.define(module)` starts such a function, whose arguments are then attributes. Calling it, or the field of a
    record that points to one, takes every argument by name.
    """

    parameters: ClassVar[dict[str, Kind]] = {}
    returns: ClassVar[Type | None] = None
    code: Function
    arguments: dict[str, Any]
    pointer: Any

    def __init_subclass__(cls, returns: Type | None = None) -> None:
        cls.parameters, cls.returns = cls.parameters | _declared(cls), returns or cls.returns

    @classmethod
    def define(cls, module: Module, name: str | None = None) -> Self:
        """Other modules find the function that has no `name` of its own, and so is named after its signature."""
        types = {parameter: kind if isinstance(kind, Type) else PTR for parameter, kind in cls.parameters.items()}
        code = Function(module, name or cls.__name__, types, cls.returns)
        module.functions.append(code)
        function = cls.at(code)
        function.code = code
        function.arguments = {name: _typed(code.arguments[name], kind) for name, kind in cls.parameters.items()}
        vars(function).update(function.arguments)
        return function

    @classmethod
    def at(cls, pointer: Value | Function) -> Self:
        function = cls()
        function.pointer = pointer
        return function

    def __call__(self, **arguments: Any) -> Any:
        _check_names(type(self), arguments, self.parameters)
        values = (getattr(given, "pointer", given) for given in (self.pointer, *arguments.values()))
        code = next(value.code for value in values if isinstance(value, Value))
        checked = [_checked(code, name, arguments[name], kind) for name, kind in self.parameters.items()]
        return code.call(self.pointer, self.returns, *checked)
