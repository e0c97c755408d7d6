"""Another library's tile configuration outlasts a product: on AMX, in its model, and under the trap."""

from __future__ import annotations

import ctypes
import struct

import isa_models
import numpy as np
import pytest

import lowp
from lowp._cpu import kernels, peak
from lowp._cpu.llvm import jit
from lowp._cpu.llvm.records import Pointer, Signature

NAMES = [name for name in isa_models.testable() if name.startswith("amx")]
THEIRS, UNUSED = struct.pack("<B15x8H16x8B8x", 1, *[32] * 8, *[8] * 8), bytes(64)
A, B = np.ones((37, 128), np.uint8), np.ones((128, 70), np.int8)
USES = {
    "interleaved": lambda: (lowp.matmul(A, B) == 128).all(),
    "plain tiles": lambda: (lowp.matmul(A, B, out=np.empty((70, 37), np.int32).T) == 128).all(),
    "wide": lambda: (lowp.matmul(A.astype(np.int16), B) == 128).all(),
    "peak": lambda: peak.peak_gops() > 0,
}


class Instruction(Signature):
    configuration: Pointer


def one_instruction(module, isa, name):
    function = Instruction.define(module)
    isa.instruction(function.code, name, (), *[] if name == "tilerelease" else [function.configuration])


def execute(name, configuration=UNUSED):
    """Gives the configuration as the instruction leaves it."""
    address = jit.load(one_instruction, kernels.choose(None).for_bytes.tile_isa, name)[Instruction.__name__]
    room = ctypes.create_string_buffer(configuration, len(configuration))
    ctypes.CFUNCTYPE(None, ctypes.c_char_p)(address)(room)
    return room.raw


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", NAMES)
def test_a_thread_gets_its_tile_configuration_back(name, use, machine, monkeypatch):
    machine(1)
    isa_models.select(name, monkeypatch)
    monkeypatch.setattr(peak, "_TURNS", 1)
    execute("ldtilecfg", THEIRS)
    assert USES[use]()
    assert execute("sttilecfg") == THEIRS
    execute("tilerelease")
    assert USES[use]()
    assert execute("sttilecfg", THEIRS) == UNUSED
