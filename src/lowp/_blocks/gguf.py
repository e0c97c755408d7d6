"""GGUF's block formats. Each reader takes blocks of bytes, shaped (N, blocks, bytes), and loses nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lowp._float_mode import in_default_float_mode
from lowp._spec.blocks import HALF_RUN, QUAD, RUN, SUPER_BLOCK, BlockArrays, column_chunks, pack_codes
from lowp._spec.checks import INT32, as_array, check_choice, check_dtype, check_integers

_IQ4_NL = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_E2M1 = tuple(sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))
_FLOAT16_EXPONENTS = range(-24, 16)

Terms = dict[str, np.ndarray]


def _split(data: np.ndarray, width: int, span: int) -> np.ndarray:
    """Fields of `width` bits: the lowest of each of `span` bytes, then their next, and then the next `span` bytes."""
    rows = data.reshape(*data.shape[:2], data.shape[2] // span, 1, span)
    values = rows >> np.arange(0, 8, width, dtype=np.uint8)[:, None] & np.uint8(2**width - 1)
    return values.reshape(*data.shape[:2], data.shape[2] * 8 // width)


def _nibbles(blocks: np.ndarray) -> np.ndarray:
    return _split(blocks[..., -16:], 4, 16)


def _five_bits(blocks: np.ndarray) -> np.ndarray:
    return _nibbles(blocks) | np.unpackbits(blocks[..., -20:-16], axis=2, bitorder="little") << 4


def _signed_bytes(blocks: np.ndarray) -> np.ndarray:
    return blocks[..., 2:] ^ 0x80


def _q4_k_codes(blocks: np.ndarray) -> np.ndarray:
    return _split(blocks[..., -128:], 4, 32)


def _q5_k_codes(blocks: np.ndarray) -> np.ndarray:
    return _q4_k_codes(blocks) | _split(blocks[..., 16:48], 1, 32) << 4


def _q6_k_codes(blocks: np.ndarray) -> np.ndarray:
    return _split(blocks[..., :128], 4, 64) | _split(blocks[..., 128:192], 2, 32) << 4


def _float16(blocks: np.ndarray, at: int) -> np.ndarray:
    return blocks[..., at : at + 2].view("<f2")[..., 0].astype(np.float16)


def _by_column(multipliers: np.ndarray) -> np.ndarray:
    n, count, each = multipliers.shape
    return multipliers.astype(np.int8).reshape(n, count * each)


def _scale(blocks: np.ndarray) -> Terms:
    return {"scale": _float16(blocks, 0)}


def _scale_and_offset(blocks: np.ndarray) -> Terms:
    return {"scale": _float16(blocks, 0), "offset": _float16(blocks, 2)}


def _six_bit_terms(blocks: np.ndarray) -> Terms:
    """Four multipliers have a byte's low six bits. The other four have a nibble, and those bytes' top two bits."""
    terms = {"scale": _float16(blocks, 0), "offset": -_float16(blocks, 2)}
    for name, first, shift in ("scale_multiplier", 4, 0), ("offset_multiplier", 8, 4):
        own, shared = blocks[..., first : first + 4], blocks[..., 12:16]
        terms[name] = _by_column(np.concatenate([own & 63, shared >> shift & 15 | own >> 6 << 4], axis=2))
    return terms


def _q6_k_terms(blocks: np.ndarray) -> Terms:
    return {"scale": _float16(blocks, 208), "scale_multiplier": _by_column(blocks[..., 192:208])}


def _power_of_two(blocks: np.ndarray) -> Terms:
    exponents = blocks[..., 0].astype(np.int32) - 128
    small = ((exponents >= _FLOAT16_EXPONENTS.start) & (exponents < _FLOAT16_EXPONENTS.stop)).all()
    with np.errstate(under="ignore"):
        return {"scale": np.ldexp(np.float32(1), exponents).astype(np.float16 if small else np.float32)}


class _BlockType(NamedTuple):
    nbytes: int  # of one block in the file
    codes: Callable[[np.ndarray], np.ndarray]
    terms: Callable[[np.ndarray], Terms]
    bits: int
    lowest: int = 0
    values: int = RUN  # in one block in the file
    block_size: int = RUN
    table: tuple[int, ...] = ()


KINDS = {
    "Q4_0": _BlockType(18, _nibbles, _scale, bits=4, lowest=-8),
    "Q4_1": _BlockType(20, _nibbles, _scale_and_offset, bits=4),
    "Q5_0": _BlockType(22, _five_bits, _scale, bits=5, lowest=-16),
    "Q5_1": _BlockType(24, _five_bits, _scale_and_offset, bits=5),
    "Q8_0": _BlockType(34, _signed_bytes, _scale, bits=8, lowest=-128),
    "Q4_K": _BlockType(144, _q4_k_codes, _six_bit_terms, bits=4, values=SUPER_BLOCK),
    "Q5_K": _BlockType(176, _q5_k_codes, _six_bit_terms, bits=5, values=SUPER_BLOCK),
    "Q6_K": _BlockType(210, _q6_k_codes, _q6_k_terms, bits=6, lowest=-32, values=SUPER_BLOCK, block_size=HALF_RUN),
    "IQ4_NL": _BlockType(18, _nibbles, _scale, bits=4, lowest=min(_IQ4_NL), table=_IQ4_NL),
    "MXFP4": _BlockType(17, _nibbles, _power_of_two, bits=4, lowest=min(_DOUBLED_E2M1), table=_DOUBLED_E2M1),
}


@in_default_float_mode
def read_tensor(raw: Any, name: Any, shape: Any) -> BlockArrays:
    name = getattr(name, "name", name)  # the gguf package gives an enum
    check_choice("kind", name, list(KINDS))
    kind, sizes = KINDS[name], check_integers("shape", shape, (0, INT32[1])).values
    if sizes.shape != (2,):
        raise ValueError(f"shape must be the two sizes (N, K), not {shape!r}")
    n, k = map(int, sizes)
    if k % kind.values:
        raise ValueError(f"shape must be (N, K) with K a multiple of {kind.values} for {name}, not {(n, k)}")
    data = np.frombuffer(raw, np.uint8) if isinstance(raw, bytes) else as_array("raw", raw)
    check_dtype("raw", data.dtype, [np.dtype(np.uint8)], "; pass the tensor's bytes, as with .view(np.uint8)")
    row_bytes = k // kind.values * kind.nbytes
    if data.size != n * row_bytes:
        raise ValueError(
            f"raw must have {n * row_bytes:,} bytes for {name} of shape {(n, k)}, not {data.size:,}; "
            "check the tensor's type and shape"
        )
    if data.ndim == 2 and data.size and data.shape == (k, n / kind.values * kind.nbytes) and n != k:
        raise ValueError(f"shape must be (N, K), and raw has {k} rows, so pass {(k, n)}, not {(n, k)}")
    blocks = np.ascontiguousarray(data).reshape(n, k // kind.values, kind.nbytes)
    codes = np.empty((n, k // RUN, QUAD * kind.bits), np.uint8)
    for columns in column_chunks(k, n):
        stored = kind.codes(blocks[columns])
        codes[columns] = pack_codes(stored.reshape(len(stored), k), kind.bits)
    table = (np.array(kind.table) - kind.lowest).astype(np.uint8) if kind.table else None
    return BlockArrays(codes, k, kind.block_size, kind.lowest, table=table, **kind.terms(blocks))
