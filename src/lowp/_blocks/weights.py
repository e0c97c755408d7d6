"""`BlockWeights`: a matrix of small codes, with a scale for each block along K."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from lowp._blocks.gguf import read_tensor
from lowp._float_mode import in_default_float_mode
from lowp._spec.blocks import QUAD, RUN, BlockArrays, check_block_size, column_chunks, pack_codes, stored_bits
from lowp._spec.checks import as_array, check_finite

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_LARGEST_CODE = 255


class BlockWeights:
    """The weights `scale * code + offset`, for `lowp.Dense`.

    `codes` (K, N) are integers that fit int8 or uint8, and are kept in as few bits as their range needs.
    `scale` and `offset` are (ceil(K / block_size), N).
    """

    __slots__ = ("_arrays",)

    def __init__(self, codes: ArrayLike, scale: ArrayLike, offset: ArrayLike | None = None, *, block_size: int) -> None:
        self._arrays = from_codes(codes, scale, offset, block_size)

    @classmethod
    def from_gguf(cls, raw: ArrayLike, kind: str, shape: tuple[int, int]) -> BlockWeights:
        """From a GGUF tensor's bytes, its type's name, such as "Q4_0", and its shape (N, K). Nothing is rounded."""
        return cls._from_arrays(*read_tensor(raw, kind, shape))

    @classmethod
    def _from_arrays(cls, *parts: Any) -> BlockWeights:
        weights = cls.__new__(cls)
        weights._arrays = BlockArrays(*parts).checked()
        return weights

    @property
    def shape(self) -> tuple[int, int]:
        """(K, N)."""
        return self._arrays.shape

    @property
    def nbytes(self) -> int:
        return self._arrays.nbytes

    @in_default_float_mode
    def dequantize(self) -> np.ndarray:
        """`scale * code + offset`, in float32, (K, N)."""
        arrays, (k, n) = self._arrays, self.shape
        result = np.empty((k, n), np.float32)
        with np.errstate(over="ignore", under="ignore"):
            for columns in column_chunks(k, n):
                scale, *offset = (term.repeat(arrays.segment, 1) for term in arrays.terms(arrays.segment, columns))
                scaled = scale * arrays.integers(columns)
                result[:, columns] = (scaled + offset[0] if offset else scaled)[:, :k].T
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self)._from_arrays, tuple(self._arrays)

    def __repr__(self) -> str:
        k, n = self.shape
        return f"<lowp.BlockWeights: {k}x{n}, {self._arrays.bits} bits in blocks of {self._arrays.block_size}>"


@in_default_float_mode
def from_codes(codes: ArrayLike, scale: ArrayLike, offset: ArrayLike | None, block_size: int) -> BlockArrays:
    block_size, (matrix, low, high) = check_block_size(block_size), _check_codes(codes)
    (k, n), bits = matrix.shape, stored_bits(high - low)
    given = {"scale": scale} if offset is None else {"scale": scale, "offset": offset}
    terms = [_check_term(name, value, (-(-k // block_size), n)) for name, value in given.items()]
    shift = None if offset is None else _whole_multiple(*terms)
    if shift is not None and low + shift >= -_LARGEST_CODE and high + shift <= _LARGEST_CODE:
        del terms[1]
    else:
        shift = 0
    if all(map(_fits_float16, terms)):
        terms = [term.astype(np.float16) for term in terms]
    packed = np.empty((n, -(-k // RUN), QUAD * bits), np.uint8)
    for columns in column_chunks(k, n):
        packed[columns] = pack_codes(matrix[:, columns].T.astype(np.uint8) - np.uint8(low % 256), bits)
    return BlockArrays(packed, k, block_size, low + shift, terms[0], terms[1] if len(terms) > 1 else None)


def _check_codes(codes: ArrayLike) -> tuple[np.ndarray, int, int]:
    matrix = as_array("codes", codes)
    if matrix.dtype.kind not in "iu":
        raise TypeError(f"codes must hold integers, not {matrix.dtype}; lowp.Dense(w, bits=4) quantizes floats")
    if matrix.ndim != 2:
        raise ValueError(f"codes must be 2-D, (K, N), not of shape {matrix.shape}")
    low, high = (int(matrix.min()), int(matrix.max())) if matrix.size else (0, 0)
    if low < -128 or high > (127 if low < 0 else 255):
        raise ValueError(f"codes must all fit int8, or all fit uint8, but run from {low} to {high}")
    return matrix, low, high


def _check_term(name: str, value: ArrayLike, shape: tuple[int, int]) -> np.ndarray:
    term = check_finite(name, value)
    if term.shape != shape:
        raise ValueError(f"{name} must have shape (ceil(K / block_size), N), here {shape}, not {term.shape}")
    return np.ascontiguousarray(term.T)


def _fits_float16(values: np.ndarray) -> bool:
    with np.errstate(over="ignore", under="ignore"):
        return bool((values.astype(np.float16) == values).all())


def _whole_multiple(scale: np.ndarray, offset: np.ndarray) -> int | None:
    """The one integer that gives every offset from its scale, if adding it to the codes changes no weight."""
    if not offset.any():
        return 0
    if not (scale.any() and _fits_float16(scale)):  # with more digits, scale * code would be rounded
        return None
    place = np.argmax(scale != 0)
    multiple = round(float(offset.flat[place]) / float(scale.flat[place]))
    return multiple if abs(multiple) <= 2 * _LARGEST_CODE and (scale * np.float32(multiple) == offset).all() else None
