"""From a generator to an address: generate, compile, cache, load. Any machine can do the first two for any other."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from lowp._cpu import cache as disk
from lowp._cpu import cache_key, host
from lowp._cpu.ir import Module
from lowp._cpu.isa import Isa
from lowp._cpu.llvm_lock import LOCK, exclusive
from lowp._exit import after_exit_handlers

Generator = Callable[..., None]


class Target(NamedTuple):
    triple: str
    tuning: str  # the CPU to schedule for; only the instruction set's own features are ever used


class Unit:
    """A loaded module: `unit["name"]` is a function's address. It is never freed, as threads may be inside it."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._addresses: dict[str, int] = {}

    def __getitem__(self, name: str) -> int:
        if name not in self._addresses:
            self._addresses[name] = exclusive(self._engine.get_function_address)(name)
        return self._addresses[name]


_units: dict[tuple[Hashable, ...], Unit] = {}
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


def _machine(isa: Isa, target: Target) -> Any:
    features = ",".join(f"+{name}" for name in isa.features)
    return llvm.Target.from_triple(target.triple).create_target_machine(features=features, opt=2, jit=True)


def _optimized(generator: Generator, isa: Isa, variant: tuple[Hashable, ...], target: Target) -> tuple[Any, Any]:
    module = Module()
    generator(module, isa, *variant)
    width = 32 * isa.lanes
    attributes = (
        f'nounwind "tune-cpu"="{target.tuning}" "no-stack-arg-probe" '
        f'"min-legal-vector-width"="{width}" "prefer-vector-width"="{width}"'
    )
    machine = _machine(isa, target)
    # A context of its own keeps lowp's types apart from Numba's.
    parsed = llvm.parse_assembly(module.text(attributes), llvm.create_context())
    parsed.triple, parsed.data_layout = target.triple, str(machine.target_data)
    parsed.verify()
    # The generators write their loops as they should run, so variables only need moving into registers.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1)))
    return parsed, machine


@exclusive
def assembly(generator: Generator, isa: Isa, *variant: Hashable, target: Target | None = None) -> str:
    """The assembly text of a module, for this machine or for any `target`."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    module, machine = _optimized(generator, isa, variant, target or _native_target())
    return machine.emit_assembly(module)


def load(generator: Generator, isa: Isa, *variant: Hashable) -> Unit:
    """The module that `generator(module, isa, *variant)` writes, ready to run."""
    return _units.get((generator, isa, variant)) or _load_once(generator, isa, variant)


@exclusive
def _load_once(generator: Generator, isa: Isa, variant: tuple[Hashable, ...]) -> Unit:
    identity = generator, isa, variant
    if identity not in _units:
        _units[identity] = _link(_object_code(generator, isa, variant), isa)
    return _units[identity]


def _object_code(generator: Generator, isa: Isa, variant: tuple[Hashable, ...]) -> bytes:
    key = cache_key.key(generator, isa, variant)
    code = disk.read(key) if key else None
    if code is None:
        module, machine = _optimized(generator, isa, variant, _native_target())
        code = machine.emit_object(module)
        # The generator may have imported more of lowp, from files that have changed.
        if key and key == cache_key.key(generator, isa, variant):
            disk.write(key, code)
    return code


def _link(code: bytes, isa: Isa) -> Unit:
    while _new_symbols:
        llvm.add_symbol(*_new_symbols.pop(0))
    # An engine owns its target machine, so no two may share one.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(isa, _native_target()))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    unit = Unit(engine)
    engine.close = engine.detach  # so that not even interpreter exit frees the code
    return unit


def define_symbol(name: str, address: int) -> None:
    """Lets the modules loaded from now on call an outside function by `name`."""
    _new_symbols.append((name, address))
