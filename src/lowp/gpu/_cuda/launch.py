"""A kernel launch as plain data, and the same made ready for the driver, so that repeating it costs little."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lowp.gpu._cuda.driver import DriverError, bindings, call
from lowp.gpu._cuda.ptx import PtxKernel, PtxModule
from lowp.gpu._cuda.tensor_tiles import SLICE_BYTES

_MOST_TENSOR_MAPS = 64  # for each parameter


@functools.cache
def _tensor_map_encoder() -> Any:
    """The driver wants a tensor map aligned to 64 bytes or more, and cuda-bindings' own wrapper aligns it to 16."""
    pointer, number = ctypes.c_void_p, ctypes.c_int
    prototype = ctypes.CFUNCTYPE(number, pointer, number, ctypes.c_uint32, *[pointer] * 5, *[number] * 4)
    return prototype(int(call("cuGetProcAddress", b"cuTensorMapEncodeTiled", 12000, 0)))  # as of CUDA 12.0


class Pointer(NamedTuple):
    """An address in one of a run's buffers, which are not known until then."""

    place: int  # in the run's list of addresses
    offset: int = 0

    def plus(self, offset: int) -> Pointer:
        return Pointer(self.place, self.offset + offset)


class TensorMap(NamedTuple):
    """A matrix of bytes, of which sm_90's copy engine fetches swizzled tiles, with zeros past its edges."""

    start: Pointer
    rows: int
    depth: int
    pitch: int
    tile_rows: int

    def encode(self, address: int) -> ctypes.Array:
        """The 128 bytes that describe it to a kernel."""
        cuda = bindings()
        pair64 = ctypes.c_uint64 * 2
        pair32 = ctypes.c_uint32 * 2
        room = ctypes.create_string_buffer(256)
        encoded = (ctypes.c_char * 128).from_buffer(room, -ctypes.addressof(room) % 128)
        status = _tensor_map_encoder()(
            encoded,
            cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
            2,
            address,
            pair64(self.depth, self.rows),
            pair64(self.pitch),
            pair32(SLICE_BYTES, self.tile_rows),
            pair32(1, 1),
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        if status:
            raise DriverError("cuTensorMapEncodeTiled", cuda.CUresult(status))
        return encoded


Argument = int | float | Pointer | TensorMap


class KernelLaunch(NamedTuple):
    kernel: PtxKernel
    grid: tuple[int, int, int]
    arguments: Mapping[str, Argument]  # those that the kernel does not declare are ignored


class LoadedLaunch:
    """Keeps the driver's array of arguments, and changes only the addresses in it. The caller holds the lock."""

    def __init__(self, launch: KernelLaunch, function: Any, module: PtxModule, stream: Any) -> None:
        count = len(module.parameters)
        self._values = (ctypes.c_uint64 * count)()  # the driver reads as many of the low bytes as a parameter has
        first = ctypes.addressof(self._values)
        self._places = (ctypes.c_uint64 * count)(*range(first, first + 8 * count, 8))
        self._pointers: list[tuple[int, int, int]] = []
        self._maps: list[tuple[int, TensorMap, dict[int, Any]]] = []  # each with its encodings, by address
        for slot, name in enumerate(module.parameters):
            argument = launch.arguments[name]
            if isinstance(argument, TensorMap):
                self._maps.append((slot, argument, {}))
            elif isinstance(argument, Pointer):
                self._pointers.append((slot, *argument))
            elif isinstance(argument, float):
                self._values[slot] = int.from_bytes(struct.pack("<f", argument), "little")
            else:
                self._values[slot] = argument
        self._launch = bindings().cuLaunchKernel
        block = module.threads, 1, 1
        self._arguments = function, *launch.grid, *block, module.shared_bytes, stream, ctypes.addressof(self._places), 0

    def __call__(self, addresses: Sequence[int]) -> None:
        for slot, place, offset in self._pointers:
            self._values[slot] = addresses[place] + offset
        for slot, matrix, encoded in self._maps:
            address = addresses[matrix.start.place] + matrix.start.offset
            if address not in encoded:
                if len(encoded) >= _MOST_TENSOR_MAPS:
                    encoded.clear()
                encoded[address] = matrix.encode(address)
            self._places[slot] = ctypes.addressof(encoded[address])
        (status,) = self._launch(*self._arguments)
        if status:
            raise DriverError("cuLaunchKernel", status)
