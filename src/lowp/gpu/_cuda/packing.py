"""The layout in which tensor cores read B, made on the host for a layer and on the device otherwise.

B is transposed, so that a column's depth is one row of bytes, padded with zeros to a multiple of 16. Columns are
padded to a multiple of 32, and each 32 are shuffled so that a thread's sums are eight neighbours in the result.
8-bit values are int8.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lowp.gpu._cuda.ptx import PtxModule, Register, Writer
from lowp.gpu._views import ceil_div, round_up

RUN = 8  # neighbouring results that one thread holds
COLUMN_GROUP = 4 * RUN

# Selectors for `interleave`. Each digit, from the right, picks one of the eight bytes of two words.
LOW_BYTES = 0x40
LOW_HALVES = 0x5410
_NEXT_BYTE = 0x11  # added to a selector, it picks the next byte of each word
_NEXT_HALF = 0x2222


def pitch_of(k: int, itemsize: int) -> int:
    """The bytes in a row of A, or a packed column of B. Even with no depth there are some, for the kernels to read."""
    return round_up(max(k * itemsize, 1), 16)


def shuffle(columns: np.ndarray) -> np.ndarray:
    """An array whose first axis is B's columns, padded and in the packed order."""
    count, *rest = columns.shape
    padded = np.zeros((round_up(count, COLUMN_GROUP), *rest), columns.dtype)
    padded[:count] = columns
    return padded.reshape(len(padded) // COLUMN_GROUP, 4, RUN // 2, 2, *rest).swapaxes(1, 2).reshape(padded.shape)


def shuffled(w: Writer, column: Register) -> Register:
    """Where `shuffle` puts a column: two fields of its number change places."""
    moved = w("mad.lo.u32", w("bfe.u32", column, 1, 2), 8, w("and.b32", column, ~0b11110))
    return w("mad.lo.u32", w("bfe.u32", column, 3, 2), 2, moved)


def pack(b: np.ndarray) -> np.ndarray:
    k, n = b.shape
    columns = np.zeros((n, pitch_of(k, b.itemsize) // b.itemsize), b.dtype)
    columns[:, :k] = b.T
    return shuffle(columns)


@dataclass(frozen=True)
class PackKernel:
    """`pack` on the device, for matrices whose rows are whole words. A block takes 128 by 128 bytes."""

    itemsize: int

    def blocks(self, k: int, n: int) -> tuple[int, int]:
        """How many go across and down one matrix."""
        return ceil_div(round_up(n, COLUMN_GROUP) * self.itemsize, 128), ceil_div(pitch_of(k, self.itemsize), 128)

    def write(self) -> PtxModule:
        w, per_word = Writer(), 4 // self.itemsize
        k = w.parameter("k")
        n = w.parameter("n")
        pitch = w.parameter("pitch")
        across, down = w.parameter("across"), w.parameter("down")
        flip = w.parameter("flip")  # xored with each word
        packed_n = w("and.b32", w("add.u32", n, COLUMN_GROUP - 1), -COLUMN_GROUP)
        thread, block = w("mov.u32", "%tid.x"), w("mov.u32", "%ctaid.x")
        x, rest = w("rem.u32", block, across), w("div.u32", block, across)
        y, matrix = w("rem.u32", rest, down), w("div.u32", rest, down)
        # A thread reads one word of each row in a chunk, which is 16 bytes of depth.
        word = w("mad.lo.u32", x, 32, w("mad.lo.u32", w("bfe.u32", thread, 5, 2), 8, w("and.b32", thread, 7)))
        chunk = w("mad.lo.u32", y, 8, w("mad.lo.u32", w("shr.u32", thread, 7), 4, w("bfe.u32", thread, 3, 2)))
        column = w("mul.lo.u32", word, per_word)
        w.do("ret", when=w("setp.ge.u32", column, packed_n))
        w.do("ret", when=w("setp.ge.u32", w("shl.b32", chunk, 4), pitch))

        source = w("mad.wide.u32", word, 4, w.parameter("b", "u64"))
        row_bytes, inside = w("mul.lo.u32", n, self.itemsize), w("setp.lt.u32", column, n)
        words = w.zeros(16 // self.itemsize)
        for i, value in enumerate(words):
            row = w("mad.lo.u32", chunk, len(words), i)
            at = w("mad.wide.u32", w("mad.lo.u32", matrix, k, row), row_bytes, source)
            wanted = w("and.pred", inside, w("setp.lt.u32", row, k))
            w.do("ld.global.nc.b32", value, f"[{at}]", when=wanted)
            w.do("xor.b32", value, value, flip, when=wanted)

        target = w("mad.wide.u32", chunk, 16, w.parameter("out", "u64"))
        for j in range(per_word):
            # Column j's values are element j of each word.
            if self.itemsize == 1:
                values = interleave(w, interleave(w, words, LOW_BYTES + _NEXT_BYTE * j), LOW_HALVES)
            else:
                values = interleave(w, words, LOW_HALVES + _NEXT_HALF * j)
            row = w("mad.lo.u32", matrix, packed_n, shuffled(w, w("add.u32", column, j)))
            w.do("st.global.v4.b32", f"[{w('mad.wide.u32', row, pitch, target)}]", values)
        return w.module(256)


def interleave(w: Writer, words: list[Register], selector: int) -> list[Register]:
    """One word from each two, with the bytes that the digits of `selector` pick."""
    return [w("prmt.b32", low, high, selector) for low, high in zip(words[::2], words[1::2], strict=True)]
