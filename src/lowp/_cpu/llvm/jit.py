"""From a generator to an address: generate, compile, cache, load. Any machine can do the first two for any other."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

import llvmlite.binding as llvm

from lowp._cpu import host
from lowp._cpu.host.lock import LOCK, exclusive
from lowp._cpu.llvm import cache as disk
from lowp._cpu.llvm import cache_key
from lowp._cpu.llvm.ir import Module
from lowp._exit import after_exit_handlers
from lowp._float_mode import in_default_float_mode

Generator = Callable[..., None]


class Subject(Protocol):
    """What a module is generated for: an instruction set, or a microkernel."""

    @property
    def features(self) -> tuple[str, ...]: ...

    @property
    def lanes(self) -> int: ...


class Target(NamedTuple):
    triple: str
    tuning: str  # the CPU to schedule for; only the instruction set's own features are ever used


class Compiled(NamedTuple):
    """A module's machine code for this CPU."""

    stored: bytes  # a line that names the functions for other modules, then the object file
    features: tuple[str, ...]


class Unit:
    """A loaded module: `unit["name"]` is a function's address. It is never freed, as threads may be inside it."""

    def __init__(self, engine: Any, names: list[str], compiled: Compiled) -> None:
        self._engine, self.compiled = engine, compiled
        self._addresses: dict[str, int] = {name: engine.get_function_address(name) for name in names}

    def __getitem__(self, name: str) -> int:
        if name not in self._addresses:
            raise LookupError(f"this module has no function of the signature {name}, but only {[*self._addresses]}")
        return self._addresses[name]


_units: dict[tuple[Generator, Subject, tuple[Hashable, ...]], Unit] = {}
_linked: dict[Compiled, Unit] = {}
_new_symbols: list[tuple[str, int]] = []

# A child forked in the middle of a compile would inherit a lock that nobody can release.
host.around_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)
after_exit_handlers(LOCK.acquire)


@cache
def _native_target() -> Target:
    host.check_executable_memory()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    return Target(host.triple(), host.cpu_name())


def _features(subject: Subject | Compiled) -> str:
    return ",".join(f"+{name}" for name in subject.features)


def _machine(subject: Subject | Compiled, target: Target) -> Any:
    return llvm.Target.from_triple(target.triple).create_target_machine(features=_features(subject), opt=2, jit=True)


def _attributes(subject: Subject, target: Target) -> str:
    width = 32 * subject.lanes
    return (
        f'nounwind "tune-cpu"="{target.tuning}" "no-stack-arg-probe" '
        f'"min-legal-vector-width"="{width}" "prefer-vector-width"="{width}"'
    )


@in_default_float_mode
def _optimized(
    generator: Generator, subject: Subject, variant: tuple[Hashable, ...], target: Target
) -> tuple[Any, Any]:
    module = Module()
    generator(module, subject, *variant)
    machine = _machine(subject, target)
    # A context of its own keeps lowp's types apart from Numba's.
    parsed = _parsed(module.text(_attributes(subject, target)), machine, llvm.create_context())
    _optimize(parsed, machine)
    return parsed, machine


def _parsed(text: str, machine: Any, context: Any) -> Any:
    parsed = llvm.parse_assembly(text, context)
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    parsed.verify()
    return parsed


def _optimize(parsed: Any, machine: Any, drops_unused: bool = False) -> None:
    # The generators write their loops as they should run, so variables only need moving into registers.
    passes = llvm.create_new_module_pass_manager()
    if drops_unused:
        passes.add_global_dead_code_eliminate_pass()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1)))


@exclusive
def assembly(generator: Generator, subject: Subject, *variant: Hashable, target: Target | None = None) -> str:
    """The assembly text of a module, for this machine or for any `target`."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    module, machine = _optimized(generator, subject, variant, target or _native_target())
    return machine.emit_assembly(module)


class ObjectPart(NamedTuple):
    """A module of an object file. The others know its functions by `prefix` and then their names."""

    module: Module
    subject: Subject
    prefix: str = ""


@exclusive
@in_default_float_mode
def object_file(parts: Sequence[ObjectPart], public: Collection[str], target: Target) -> bytes:
    """Position-independent code, with only the `public` symbols. Each part uses just its own subject's features."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(target.triple).create_target_machine(opt=2, reloc="pic", codemodel="small")
    context = llvm.create_context()
    whole = _parsed("", machine, context)
    for module, subject, prefix in parts:
        attributes = f'{_attributes(subject, target)} "target-features"="{_features(subject)}"'
        parsed = _parsed(module.text(attributes), machine, context)
        for function in _defined(parsed):
            function.name = prefix + function.name
        whole.link_in(parsed)
    for function in _defined(whole):
        if function.name not in public:
            function.linkage = "internal"
    _optimize(whole, machine, drops_unused=True)
    return machine.emit_object(whole)


def _defined(parsed: Any) -> list[Any]:
    return [function for function in parsed.functions if not function.is_declaration]


def load(generator: Generator, subject: Subject, *variant: Hashable) -> Unit:
    """The module that `generator(module, subject, *variant)` writes, ready to run."""
    return _units.get((generator, subject, variant)) or _load_once(generator, subject, variant)


def compiled(generator: Generator, subject: Subject, *variant: Hashable) -> Compiled:
    return load(generator, subject, *variant).compiled


@exclusive
def link_all(modules: Iterable[Compiled]) -> None:
    """Links them all in one call, since a call for each would start a thread for each."""
    for module in modules:
        link(module)


def link(code: Compiled) -> Unit:
    return _linked.get(code) or _link(code)


@exclusive
def _load_once(generator: Generator, subject: Subject, variant: tuple[Hashable, ...]) -> Unit:
    identity = generator, subject, variant
    if identity not in _units:
        _units[identity] = _link(Compiled(_object_code(generator, subject, variant), subject.features))
    return _units[identity]


def _object_code(generator: Generator, subject: Subject, variant: tuple[Hashable, ...]) -> bytes:
    key = cache_key.key(generator, subject, variant)
    code = disk.read(key) if key else None
    if code is None:
        module, machine = _optimized(generator, subject, variant, _native_target())
        names = " ".join(function.name for function in _defined(module) if function.name[0].isupper())
        code = names.encode() + b"\n" + machine.emit_object(module)
        # The generator may have imported more of lowp, from files that have changed.
        if key and key == cache_key.key(generator, subject, variant):
            disk.write(key, code)
    return code


@exclusive
def _link(module: Compiled) -> Unit:
    if module in _linked:
        return _linked[module]
    names, _, code = module.stored.partition(b"\n")
    while _new_symbols:
        llvm.add_symbol(*_new_symbols.pop(0))
    # An engine owns its target machine, so no two may share one.
    blank = llvm.parse_assembly("")
    engine = llvm.create_mcjit_compiler(blank, _machine(module, _native_target()))
    engine.remove_module(blank)  # or it would be compiled, which takes longer than the rest of this
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _linked[module] = unit = Unit(engine, names.decode().split(), module)
    engine.close = engine.detach  # so that not even interpreter exit frees the code
    return unit


def define_symbol(name: str, address: int) -> None:
    """Lets the modules loaded from now on call an outside function by `name`."""
    _new_symbols.append((name, address))
