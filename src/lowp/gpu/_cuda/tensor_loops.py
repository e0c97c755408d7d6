"""The main loops of the tensor-core kernels, which leave a tile's sums in registers.

Both operands are rows of bytes along the depth. Counted in bytes, float16 and 8-bit fragments have the same layout,
so one loop serves both. Slices of the depth arrive in a ring of stages in shared memory, several ahead of their use.
"""

from __future__ import annotations

from abc import ABC, abstractmethod

from lowp.gpu._cuda.frame import Frame
from lowp.gpu._cuda.packing import COLUMN_GROUP
from lowp.gpu._cuda.ptx import TENSOR_MAP, Register, Writer
from lowp.gpu._cuda.tensor_tiles import BARRIER_BYTES, ONES_BYTES, SLICE_BYTES, STRIP_ROWS, TensorTile

_ONES = 0x01010101
_STEP_BYTES = 32  # the depth that one instruction multiplies
_STEPS = SLICE_BYTES // _STEP_BYTES
_CHUNK_BYTES = 16  # that a thread copies at a time
_CHUNKS = SLICE_BYTES // _CHUNK_BYTES  # in a row of a stage
_WARPGROUP_ROWS = 4 * STRIP_ROWS  # wgmma works on four warps at once

# Fields of a wgmma operand's descriptor, which counts in sixteens of bytes.
_DESCRIPTOR_UNIT = 16
_SWIZZLE_128_BYTES = 1 << 62
_EIGHT_ROWS_APART = (8 * SLICE_BYTES // _DESCRIPTOR_UNIT) << 32
_LEADING_OFFSET = 1 << 16


class TensorLoop(ABC):
    """What the two loops share: a thread's place in the tile, its sums, and the ring of stages."""

    def __init__(self, w: Writer, frame: Frame, tile: TensorTile, a_type: str, *, row_sums: bool) -> None:
        self.w = w
        self.frame = frame
        self.tile = tile
        self._floats = a_type == "f16"
        self._shape = "k16" if self._floats else "k32"
        self._types = "f32.f16.f16" if self._floats else f"s32.{a_type}.s8"
        self._depth = w.parameter("depth")  # in bytes

        self.lane = w("and.b32", frame.thread, 31)
        self.warp = w("shr.u32", frame.thread, 5)
        self.down = w("rem.u32", self.warp, tile.warps_down)
        self.across = w("div.u32", self.warp, tile.warps_down)
        # For each strip of 16 rows: four sums for each 8 columns, and four of A times a column of ones.
        self.sums = [w.zeros(tile.warp_columns // 2) for _ in range(tile.rows // tile.row_step)]
        self.row_sums = [w.zeros(4 if row_sums else 0) for _ in self.sums]

        self._shared = w("mov.u32", "shared")
        self._end = w("add.u32", self._shared, tile.stages * tile.stage_bytes)
        self._read = w("mov.b32", self._shared)  # the stage in use
        self._write = w("mov.b32", self._shared)  # the stage to fill next
        self._fetched = w("mov.b32", 0)  # bytes of depth

    @abstractmethod
    def write(self) -> None: ...

    def _advance(self, stage: Register) -> Register:
        """Moves to the next stage, and gives whether that is the first again."""
        w = self.w
        w.do("add.u32", stage, stage, self.tile.stage_bytes)
        wrapped = w("setp.eq.u32", stage, self._end)
        w.do("mov.b32", stage, self._shared, when=wrapped)
        return wrapped

    def _end_fetch(self) -> None:
        self.w.do("add.u32", self._fetched, self._fetched, SLICE_BYTES)
        self._advance(self._write)

    def _begin_loop(self) -> Register:
        done = self.w("mov.b32", 0)
        self.w.label("LOOP")
        return done

    def _end_loop(self, done: Register) -> None:
        self.w.do("add.u32", done, done, SLICE_BYTES)
        self.w.do("bra", "LOOP", when=self.w("setp.lt.u32", done, self._depth))


class MmaLoop(TensorLoop):
    """Every thread copies with cp.async, and each warp multiplies fragments that it loads into registers."""

    def _swizzled(self, row: Register, chunk: Register) -> Register:
        """A row's chunks of 16 bytes are xored with its number, against bank conflicts."""
        w = self.w
        return w("mad.lo.u32", row, SLICE_BYTES, w("shl.b32", w("xor.b32", chunk, w("and.b32", row, 7)), 4))

    def _plan_copies(self) -> None:
        """Works out which chunk of which rows this thread copies, for every slice."""
        w = self.w
        frame = self.frame
        tile = self.tile
        row, chunk = w("shr.u32", frame.thread, 3), w("and.b32", frame.thread, 7)
        self._target = self._swizzled(row, chunk)
        self._skip = w("shl.b32", chunk, 4)
        self._copies: list[tuple[int, Register, Register | None]] = []  # a stage's row, its source, and if it is read
        pitch = w.parameter("pitch")
        packed_n = w("and.b32", w("add.u32", frame.n, COLUMN_GROUP - 1), -COLUMN_GROUP)
        operands = ("a", frame.top, frame.m, tile.rows, 0), ("b", frame.left, packed_n, tile.columns, tile.rows)
        for name, corner, size, count, start in operands:
            base, first_row = w.parameter(name, "u64"), frame.first_row(name)
            for i in range(0, count, tile.threads // _CHUNKS):
                wanted = w("add.u32", w("add.u32", corner, i), row)
                source = w("mad.wide.u32", w("add.u32", first_row, frame.clamped(wanted, size)), pitch, base)
                # With few rows, repeating the last would have every block read one address over and over.
                inside = w("setp.lt.u32", wanted, size) if tile.rows == STRIP_ROWS and name == "a" else None
                self._copies.append((start + i, source, inside))

    def _fetch(self, part: int = 0, parts: int = 1) -> None:
        """Starts copying a part of the next slice. Depth past the end arrives as zeros."""
        w = self.w
        at = w("add.u32", self._fetched, self._skip)
        size = w("selp.b32", _CHUNK_BYTES, 0, w("setp.lt.u32", at, self._depth))
        offset = w("cvt.u64.u32", at)
        for row, source, inside in self._copies[part::parts]:
            swizzle = row % _CHUNKS * _CHUNK_BYTES
            target = w("add.u32", self._write, w("xor.b32", self._target, swizzle))
            start = w("add.u64", source, offset)
            count = w("selp.b32", size, 0, inside) if inside else size
            w.do("cp.async.cg.shared.global", f"[{target}+{SLICE_BYTES * row}]", f"[{start}]", _CHUNK_BYTES, count)
        if part == parts - 1:
            w.do("cp.async.commit_group")
            self._end_fetch()

    def write(self) -> None:
        w = self.w
        tile = self.tile
        lane = self.lane
        self._plan_copies()
        for _ in range(tile.stages - 1):
            self._fetch()

        half = w("shr.u32", lane, 4)
        a_at = self._swizzled(w("mad.lo.u32", self.down, STRIP_ROWS, w("and.b32", lane, 15)), half)
        b_row = w("mad.lo.u32", self.across, tile.warp_columns, w("mad.lo.u32", half, 8, w("and.b32", lane, 7)))
        b_at = self._swizzled(w("add.u32", b_row, tile.rows), w("and.b32", w("shr.u32", lane, 3), 1))
        # Two sets of fragments, since each is loaded one step before it is used.
        a_sets = [[w.zeros(4) for _ in self.sums] for _ in range(2)]
        b_sets = [[w.zeros(4) for _ in range(tile.warp_columns // 16)] for _ in range(2)]
        ones = [w("mov.b32", _ONES)] * 2

        def load(step: int) -> None:
            if step == 0:
                w.do("cp.async.wait_group", tile.stages - 2)
                w.do("bar.sync", 0)
            for sets, first, row_step in (a_sets, a_at, tile.row_step), (b_sets, b_at, 16):
                at = w("add.u32", w("xor.b32", first, _STEP_BYTES * step), self._read)
                for i, fragment in enumerate(sets[step % 2]):
                    w.do("ldmatrix.sync.aligned.m8n8.x4.shared.b16", fragment, f"[{at}+{SLICE_BYTES * row_step * i}]")
            if step == _STEPS - 1:
                self._advance(self._read)

        mma = f"mma.sync.aligned.m16n8{self._shape}.row.col.{self._types}.{self._types[:3]}"
        load(0)
        done = self._begin_loop()
        for step in range(_STEPS):
            load((step + 1) % _STEPS)
            if step < _STEPS - 1:
                self._fetch(step, _STEPS - 1)
            b_words = [word for fragment in b_sets[step % 2] for word in fragment]
            for a_words, strip, row_sums in zip(a_sets[step % 2], self.sums, self.row_sums, strict=True):
                for j in range(0, len(b_words), 2):
                    sums = strip[2 * j : 2 * j + 4]
                    w.do(mma, sums, a_words, b_words[j : j + 2], sums)
                if row_sums:
                    w.do(mma, row_sums, a_words, ones, row_sums)
        self._end_loop(done)


class WgmmaLoop(TensorLoop):
    """One thread asks the copy engine for each slice, and groups of four warps multiply it in shared memory."""

    def _barrier(self, stage: Register) -> str:
        """The address of the barrier that tells when a stage is full."""
        w = self.w
        index = w("div.u32", w("sub.u32", stage, self._shared), self.tile.stage_bytes)
        return f"[{w('mad.lo.u32', index, BARRIER_BYTES, self._end)}+{ONES_BYTES}]"

    def _descriptor(self, address: Register) -> Register:
        """Describes an operand with the 128-byte swizzle, and 1024 bytes from eight rows to the next eight."""
        w = self.w
        start = w("cvt.u64.u32", w("bfe.u32", address, 4, 14))  # 14 bits, in the descriptor's unit
        return w("or.b64", start, _SWIZZLE_128_BYTES | _EIGHT_ROWS_APART | _LEADING_OFFSET)

    def _set_up(self) -> None:
        w = self.w
        frame = self.frame
        tile = self.tile
        self._leader = w("setp.eq.u32", frame.thread, 0)
        self._copies = [  # a tensor map, the block's first row in it, and the offset in a stage
            (w.parameter(f"{name}_map", TENSOR_MAP), w("add.u32", frame.first_row(name), corner), SLICE_BYTES * start)
            for name, corner, start in (("a", frame.top, 0), ("b", frame.left, tile.rows))
        ]
        for stage in range(tile.stages):
            barrier = f"[{self._end}+{ONES_BYTES + BARRIER_BYTES * stage}]"
            w.do("mbarrier.init.shared.b64", barrier, 1, when=self._leader)
        if self.row_sums[0]:  # 128 threads fill the tile of ones, with two words each
            at = w("mad.lo.u32", w("and.b32", frame.thread, 127), 4, self._end)
            for start in 0, ONES_BYTES // 2:
                w.do("st.shared.b32", f"[{at}+{start}]", _ONES)
        w.do("fence.proxy.async")
        w.do("bar.sync", 0)

    def _fetch(self) -> None:
        w = self.w
        wanted = w("and.pred", self._leader, w("setp.lt.u32", self._fetched, self._depth))
        full = self._barrier(self._write)
        w.do("mbarrier.arrive.expect_tx.shared.b64", "_", full, self.tile.stage_bytes, when=wanted)
        copy = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        for tensor_map, row, offset in self._copies:
            w.do(copy, f"[{self._write}+{offset}]", f"[{tensor_map}, {{{self._fetched}, {row}}}]", full, when=wanted)
        self._end_fetch()

    def write(self) -> None:
        w, tile = self.w, self.tile
        self._set_up()
        for _ in range(tile.stages - 1):
            self._fetch()

        # The shuffle tells the compiler that the value is the same across the warp.
        group = w("shfl.sync.idx.b32", w("shr.u32", self.warp, 2), 0, 31, -1)
        a_offset = w("mul.lo.u32", group, _WARPGROUP_ROWS * SLICE_BYTES)
        phase, ones = w("mov.b32", 0), self._descriptor(self._end)
        # Add to the sums; and for floats, neither negate nor transpose an operand.
        options: list[str | int] = [w("setp.eq.u32", 0, 0), *([1, 1, 0, 0] if self._floats else [])]

        def wgmma(columns: int) -> str:
            return f"wgmma.mma_async.sync.aligned.m64n{columns}{self._shape}.{self._types}"

        done = self._begin_loop()
        full, ready = self._barrier(self._read), w.new("p")
        w.label("WAIT")
        w.do("mbarrier.try_wait.parity.shared.b64", ready, full, phase)
        w.do("bra", "WAIT", when=f"!{ready}")
        a_slice = self._descriptor(w("add.u32", self._read, a_offset))
        b_slice = self._descriptor(w("add.u32", self._read, SLICE_BYTES * tile.rows))
        w.do("wgmma.fence.sync.aligned")
        for step in range(_STEPS):
            for i, (strip, row_sums) in enumerate(zip(self.sums, self.row_sums, strict=True)):
                a_bytes = _STEP_BYTES * step + SLICE_BYTES * tile.row_step * i
                a_part = w("add.u64", a_slice, a_bytes // _DESCRIPTOR_UNIT)
                b_part = w("add.u64", b_slice, _STEP_BYTES * step // _DESCRIPTOR_UNIT)
                w.do(wgmma(tile.warp_columns), strip, a_part, b_part, *options)
                if row_sums:
                    w.do(wgmma(8), row_sums, a_part, ones, *options)
        w.do("wgmma.commit_group.sync.aligned")
        w.do("wgmma.wait_group.sync.aligned", 1)
        w.do("bar.sync", 0)  # every warp is done with the stage before this one
        self._fetch()
        w.do("xor.b32", phase, phase, 1, when=self._advance(self._read))
        self._end_loop(done)
        w.do("wgmma.wait_group.sync.aligned", 0)
