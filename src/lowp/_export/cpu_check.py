"""Code that asks whether the CPU has a kernel's instructions, without the C library."""

from __future__ import annotations

from collections.abc import Collection

from lowp._cpu.llvm.ir import BOOL, I32, I64, Function, Module, Value

# From Intel's manual, volume 2A: CPUID's leaf, its subleaf, the register, and the bit.
_EAX, _EBX, _ECX, _EDX = range(4)
_X86_BITS = {
    "fma": (1, 0, _ECX, 12),
    "osxsave": (1, 0, _ECX, 27),
    "avx": (1, 0, _ECX, 28),
    "f16c": (1, 0, _ECX, 29),
    "avx2": (7, 0, _EBX, 5),
    "avx512f": (7, 0, _EBX, 16),
    "avx512dq": (7, 0, _EBX, 17),
    "avx512bw": (7, 0, _EBX, 30),
    "avx512vl": (7, 0, _EBX, 31),
    "avx512vnni": (7, 0, _ECX, 11),
    "amx-tile": (7, 0, _EDX, 24),
    "amx-int8": (7, 0, _EDX, 25),
    "avxvnni": (7, 1, _EAX, 4),
}
_SAVED_STATE = {"avx": 0x6, "avx512f": 0xE0, "amx-tile": 0x60000}  # the bits of XCR0 that the system must have set
_REQUEST_PERMISSION, _TILE_DATA = 0x1023, 18  # for Linux's arch_prctl

# llvmlite can assemble only for the host, so these are machine code.
_X86_ROUTINES = {
    # push rbx; mov r8, rdx; mov eax, edi; mov ecx, esi; cpuid; store eax, ebx, ecx and edx at r8; pop rbx; ret
    "cpuid": "53 4989d0 89f8 89f1 0fa2 418900 41895804 41894808 4189500c 5b c3",
    "xcr0": "31c9 0f01d0 c3",  # xor ecx, ecx; xgetbv; ret
    "arch_prctl": "b89e000000 0f05 c3",  # mov eax, 158; syscall; ret
}

# An ID register, and where the feature's four bits are. Linux has let programs read these since 4.11.
_ARM_FIELDS = {"dotprod": ("ID_AA64ISAR0_EL1", 44), "i8mm": ("ID_AA64ISAR1_EL1", 52)}


def define_cpu_check(module: Module, architecture: str, features: Collection[str]) -> Function:
    """A function that gives whether these features may be used. For AMX, it asks the system's leave."""
    code = Function(module, "lowp.check_cpu", {}, BOOL)
    module.functions.append(code)
    if architecture == "aarch64":
        _check_arm(code, [name for name in features if name != "neon"])  # which Linux's ABI requires
    elif features:
        _check_x86(code, ["osxsave", "avx", *features])
    code.leave(1)
    return code


def _require(code: Function, condition: Value) -> None:
    with code.when(~condition):
        code.leave(0)


def _check_arm(code: Function, features: Collection[str]) -> None:
    read = "llvm.read_volatile_register.i64"
    code.module.declarations[read] = f"declare i64 @{read}(metadata)"
    for register, first_bit in (_ARM_FIELDS[name] for name in features):
        value = code.emit(I64, f'call i64 @{read}(metadata !{{!"{register}"}})')
        _require(code, (value >> first_bit) & 15 != 0)


def _routine(code: Function, name: str) -> Value:
    machine_code = bytes.fromhex(_X86_ROUTINES[name])
    escaped = "".join(f"\\{byte:02x}" for byte in machine_code)
    code.module.declarations[f"lowp.{name}"] = (
        f'define void @lowp.{name}() naked nounwind prologue [{len(machine_code)} x i8] c"{escaped}" {{ unreachable }}'
    )
    return code.value(Function(code.module, f"lowp.{name}", {}, None))


def _check_x86(code: Function, features: Collection[str]) -> None:
    registers, needs = code.stack(4 * I32.size), [_X86_BITS[name] for name in features]

    def register(number: int) -> Value:
        return (registers + I32.size * number).load(I32)

    code.call(_routine(code, "cpuid"), None, 0, 0, registers)
    _require(code, register(_EAX) >= max(leaf for leaf, *_ in needs))
    for question in sorted({need[:2] for need in needs}):  # a subleaf that a CPU lacks reads as zeros
        code.call(_routine(code, "cpuid"), None, *question, registers)
        for number, bit in (need[2:] for need in needs if need[:2] == question):
            _require(code, (register(number) >> bit) & 1 != 0)
    state = sum(_SAVED_STATE.get(name, 0) for name in features)
    _require(code, code.call(_routine(code, "xcr0"), I32) & state == state)
    if "amx-tile" in features:
        _require(code, code.call(_routine(code, "arch_prctl"), I64, _REQUEST_PERMISSION, _TILE_DATA) == 0)
