"""Runs PTX text in NumPy, by the rules of NVIDIA's PTX ISA, for the instructions that lowp writes.

Each warp runs alone from one barrier to the next, in many blocks at once. An asynchronous copy poisons its target at
once and lands only when it is waited for. wgmma hides its sums, and watches its operands, until it is waited for. So
a missing barrier or wait gives a wrong result or a `Fault`, as does any access that is misaligned or outside an
allocation. Not modelled: speed, races within one warp, and the order and rounding of float sums in tensor cores.
"""

import functools
import operator
import re
from typing import NamedTuple

import numpy as np

POISON = 0x7F  # as float16 a NaN, and as float32 huge
_SHARED_START = 1024
_BLOCKS_AT_ONCE = 256
_LANE = np.arange(32)
_TYPES = {"pred": np.dtype(bool)} | {
    f"{letter}{bits}": np.dtype(f"{kind}{bits // 8}")
    for letter, kind in zip("busf", "uuif", strict=True)
    for bits in (8, 16, 32, 64)
    if (letter, bits) != ("f", 8)
}
_U32, _U64 = _TYPES["u32"], _TYPES["u64"]
_REGISTERS = {"h": _TYPES["b16"], "r": _U32, "d": _U64, "p": _TYPES["pred"]}
_ARITHMETIC = {
    "mov": lambda x: x,
    "cvta": lambda x: x,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mad": lambda x, y, z: x * y + z,
    "fma": lambda x, y, z: (x.astype(float) * y + z).astype(np.float32),
    "div": np.floor_divide,
    "rem": np.remainder,
    "min": np.minimum,
    "max": np.maximum,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "bfe": lambda x, start, size: x >> start & (np.uint32(1) << size) - np.uint32(1),
}


class Fault(Exception):
    """What a GPU would report as an error, or leave undefined."""


def require(condition, message):
    if not condition:
        raise Fault(message)


class Memory:
    """Global memory: allocations with gaps between them. Its addresses are also the host's, for tests to look in."""

    def __init__(self, size=2**30):
        self.bytes = np.zeros(size, np.uint8)
        self.valid = np.zeros(size, bool)
        self.base = self.bytes.ctypes.data
        self.sizes = {}
        self._next = -self.base % 256 + 256

    def allocate(self, size):
        start = self._next
        self._next += size + -size % 256 + 4096
        require(self._next < len(self.bytes), "the model's memory is used up")
        self.bytes[start : start + size] = POISON
        self.valid[start : start + size] = True
        self.sizes[self.base + start] = size
        return self.base + start

    def free(self, address):
        self.valid[address - self.base :][: self.sizes.pop(address)] = False

    def holds(self, address, size):
        start = address - self.base
        return 0 <= start <= len(self.bytes) - size and self.valid[start : start + size].all()

    def span(self, address, size):
        require(self.holds(address, size), "a copy is out of bounds")
        return self.bytes[address - self.base :][:size]

    def locate(self, addresses, size):
        """For each address, the indices of `size` bytes."""
        starts = addresses - self.base
        require(not (addresses % size).any(), "a global address is misaligned")
        inside = ((starts >= 0) & (starts <= len(self.bytes) - size)).all()
        require(inside and (self.valid[starts] & self.valid[starts + size - 1]).all(), "out of bounds")
        return starts[:, None] + np.arange(size)


class TensorMap(NamedTuple):
    """What cuTensorMapEncodeTiled was given, for a matrix of bytes with the 128-byte swizzle."""

    address: int
    columns: int
    rows: int
    pitch: int
    box_columns: int
    box_rows: int

    def box(self, memory, column, row):
        box = np.zeros((self.box_rows, self.box_columns), np.uint8)
        width = min(self.box_columns, self.columns - column)
        for i in range(min(self.box_rows, self.rows - row) * (width > 0)):
            box[i, :width] = memory.span(self.address + (row + i) * self.pitch + column, width)
        return box


class Instruction(NamedTuple):
    guard: str | None
    op: list
    operands: list


class Kernel:
    def __init__(self, text):
        self.version = tuple(map(int, re.search(r"\.version (\d+)\.(\d+)", text).groups()))
        self.target = re.search(r"\.target sm_(\w+)", text)[1]
        self.name = re.search(r"\.entry (\w+)", text)[1]
        self.threads = int(re.search(r"\.reqntid (\d+)", text)[1])
        declared = re.findall(r"\.param (?:\.align \d+ )?\.[a-z](\d+) (\w+)(?:\[(\d+)\])?", text)
        self.parameter_sizes = {name: int(bits) // 8 * int(count or 1) for bits, name, count in declared}
        self.code, self.labels = [], {}
        for line in text.splitlines():
            if line.endswith(":"):
                self.labels[line[:-1]] = len(self.code)
            elif line.endswith(";") and not line.startswith("."):
                guard, op, rest = re.fullmatch(r"(?:@(\S+) )?([^ ;]+) ?(.*);", line).groups()
                operands = re.findall(r"\[.*?\]|\{.*?\}|[^, ]+", rest)
                operands = [x[1:-1].split(", ") if x[0] == "{" else x for x in operands]
                self.code.append(Instruction(guard, op.split("."), operands))
        self.has_barriers = any(instruction.op[0] == "bar" for instruction in self.code)

    def launch(self, grid, shared_bytes, parameters, memory):
        """`parameters` has the bits of each as an integer, or else a TensorMap."""
        blocks, warps = np.indices(grid).reshape(3, -1), self.threads // 32
        for start in range(0, blocks.shape[1], _BLOCKS_AT_ONCE):
            some = blocks[:, start : start + _BLOCKS_AT_ONCE]
            if self.has_barriers:
                groups = [(some, np.full(some.shape[1], warp)) for warp in range(warps)]
            else:  # the warps cannot meet, so they too run at once
                groups = [(np.repeat(some, warps, 1), np.tile(np.arange(warps), some.shape[1]))]
            shared = _Shared(len(groups[0][1]), shared_bytes)
            running = [_Warps(self, *group, parameters, shared, memory).run() for group in groups]
            with np.errstate(all="ignore"):
                while running:
                    running = [warps for warps in running if next(warps, "ended") != "ended"]
            require(not any(barrier.copies for barrier in shared.barriers.values()), "a block ended during a copy")


class _Barrier:
    def __init__(self):
        self.phase, self.expected_bytes, self.copies = 0, None, []


class _Shared:
    """The shared memory of each block, end to end."""

    def __init__(self, blocks, size):
        self.size = size
        self.bytes = np.full(blocks * size, POISON, np.uint8)
        self.barriers = {}  # by block and address

    def locate(self, blocks, addresses):
        offsets = addresses - _SHARED_START
        require(not offsets.size or 0 <= offsets.min() <= offsets.max() < self.size, "outside shared memory")
        return blocks * self.size + offsets


def _swizzled(start, rows, width, stride=1024):
    """The addresses of a tile's bytes. Each eight rows take 1024 bytes, and bits 4 to 6 are xored with bits 7 to 9."""
    row = np.arange(rows)[:, None]
    at = start + row // 8 * stride + row % 8 * 128 + np.arange(width)
    return at ^ (at >> 7 & 7) << 4


@functools.cache
def _constant(value, dtype, lanes):
    return np.full(lanes, value % 2 ** (8 * dtype.itemsize), f"u{dtype.itemsize}").view(dtype)


class _Warps:
    """Warps of different blocks, which run the same instructions. A register is an array of all their lanes."""

    def __init__(self, kernel, blocks, warps, parameters, shared, memory):
        self.kernel, self.parameters, self.shared, self.memory = kernel, parameters, shared, memory
        self.count, self.warps = len(warps), warps
        self.block_of = np.repeat(np.arange(self.count), 32)
        self.registers = {
            f"%ctaid.{axis}": np.repeat(at, 32).astype(_U32) for axis, at in zip("xyz", blocks, strict=True)
        }
        self.registers["%tid.x"] = (32 * warps[:, None] + _LANE).ravel().astype(_U32)
        self.alive = self.on = np.ones(32 * self.count, bool)
        self.guarded = False
        self.started = {"cp": [], "wgmma": []}  # asynchronous work that is in no group yet
        self.groups = {"cp": [], "wgmma": []}
        self.hidden_sums = {}
        self.needs_proxy_fence, self.needs_wgmma_fence = False, True

    def get(self, name, dtype=_U32):
        if name[0] == "%":
            require(name in self.registers, f"{name} is read before it is written")
            return self.registers[name].view(dtype)
        if name in self.parameters:  # its address
            return _constant(list(self.parameters).index(name), dtype, len(self.on))
        return _constant(_SHARED_START if name == "shared" else int(name), dtype, len(self.on))

    def put(self, name, value):
        value = value.view(_REGISTERS[name[1]])
        require(len(value) == len(self.on), f"{name} is not as wide as its value")
        self.registers[name] = np.where(self.on, value, self.get(name, value.dtype)) if self.guarded else value

    def words(self, names):
        return np.stack([self.get(name) for name in names], 1)

    def put_words(self, names, words):
        for name, column in zip(names, np.ascontiguousarray(words.view(_U32).reshape(len(self.on), -1).T), strict=True):
            self.put(name, column)

    def address(self, text):
        name, _, offset = text[1:-1].partition("+")
        return self.get(name, _REGISTERS[name[1]]).astype(np.int64) + int(offset or 0)

    def locate_shared(self, text, size, on=slice(None)):
        addresses = self.address(text)[on]
        require(not (addresses % size).any(), "a shared address is misaligned")
        return self.shared.locate(self.block_of[on, None], addresses[:, None] + np.arange(size))

    def run(self):
        """A generator that stops at each barrier."""
        at = 0
        while True:
            guard, op, operands = self.kernel.code[at]
            at += 1
            self.guarded, self.on = bool(guard), self.alive
            if guard:
                self.on = self.alive & (self.get(guard.lstrip("!"), _TYPES["pred"]) ^ guard.startswith("!"))
                if not self.on.any():
                    continue
            if "sync" in op or op[0] == "bar":
                lanes = self.on.reshape(-1, 32)
                require((lanes == lanes[:, :1]).all(), f"only some lanes of a warp reach {op[0]}")
            if op[0] == "ret":
                self.alive = self.alive & ~self.on
                if not self.alive.any():
                    return
            elif op[0] == "bra":
                require((self.on == self.alive).all(), "the model has no divergent branches")
                at = self.kernel.labels[operands[0]]
            elif op[0] == "bar":
                yield "at a barrier"
            elif "commit_group" in op:
                self.groups[op[0]].append(self.started[op[0]])
                self.started[op[0]] = []
            elif "wait_group" in op:
                self.wait(op[0], int(operands[0]))
            elif op[0] in _ARITHMETIC:
                self.arithmetic(op, *operands)
            else:
                getattr(self, f"do_{op[0]}")(op, *operands)

    def arithmetic(self, op, target, *sources):
        dtype = _TYPES[op[-1]]
        if "wide" in op:
            wide = np.dtype(f"{dtype.kind}8")
            values = [self.get(x, dtype).astype(wide) for x in sources[:2]] + [self.get(x, wide) for x in sources[2:]]
        else:
            values = [self.get(x, dtype) for x in sources]
        self.put(target, _ARITHMETIC[op[0]](*values))

    def do_shl(self, op, target, value, count):
        dtype = _TYPES[op[-1]]
        count = np.minimum(self.get(count), 8 * dtype.itemsize).astype(dtype)
        self.put(target, (np.left_shift if op[0] == "shl" else np.right_shift)(self.get(value, dtype), count))

    do_shr = do_shl

    def do_setp(self, op, target, *sources):
        self.put(target, getattr(operator, op[1])(*(self.get(x, _TYPES[op[-1]]) for x in sources)))

    def do_selp(self, op, target, chosen, other, condition):
        self.put(target, np.where(self.get(condition, _TYPES["pred"]), self.get(chosen), self.get(other)))

    def do_cvt(self, op, target, *sources):
        if "f16x2" in op:  # the first source is the upper half
            self.put_words([target], self.words(sources[::-1]).view(np.float32).astype(np.float16))
        else:
            self.put(target, self.get(sources[0], _TYPES[op[-1]]).astype(_TYPES[op[-2]]))

    def do_prmt(self, op, target, low, high, selector):
        digits = [int(selector) >> 4 * i & 15 for i in range(4)]
        self.put_words([target], np.ascontiguousarray(self.words([low, high]).view(np.uint8)[:, digits]))

    def do_dp4a(self, op, target, left, right, addend):
        left, right = (self.get(x, _TYPES[f"{t[0]}8"]) for x, t in zip((left, right), op[1:], strict=True))
        products = (left.astype(np.int32) * right).reshape(-1, 4).sum(1, np.int32)
        self.put(target, products + self.get(addend, _TYPES["s32"]))

    def do_shfl(self, op, target, value, lane, clamp, mask):
        require((clamp, mask) == ("31", "-1"), "the model shuffles whole warps")
        sources = _LANE ^ int(lane) if "bfly" in op else np.full(32, int(lane))
        self.put(target, self.get(value).reshape(-1, 32)[:, sources].ravel())

    def locate(self, op, address, size):
        """An array of bytes, and the indices in it for each lane that is on."""
        if "shared" in op:
            return self.shared.bytes, self.locate_shared(address, size, self.on)
        return self.memory.bytes, self.memory.locate(self.address(address)[self.on], size)

    def do_ld(self, op, targets, address):
        size = _TYPES[op[-1]].itemsize
        if "param" in op:
            self.put(targets, _constant(self.parameters[address[1:-1]], np.dtype(f"u{size}"), len(self.on)))
            return
        targets = [targets] if isinstance(targets, str) else targets
        source, where = self.locate(op, address, size * len(targets))
        values = np.zeros((len(self.on), len(targets)), f"u{size}")
        values[self.on] = source[where].view(values.dtype)
        for name, column in zip(targets, values.T, strict=True):
            self.put(name, column.astype(_REGISTERS[name[1]]))

    def do_st(self, op, address, sources):
        size = _TYPES[op[-1]].itemsize
        sources = [sources] if isinstance(sources, str) else sources
        values = np.stack([self.get(x, _U64 if size == 8 else _U32) for x in sources], 1).astype(f"u{size}")
        target, where = self.locate(op, address, size * len(sources))
        target[where] = values[self.on].view(np.uint8)
        self.needs_proxy_fence |= "shared" in op

    def do_fence(self, op):
        self.needs_proxy_fence = False

    def do_cp(self, op, target, source, *rest):
        if "bulk" in op:
            self.copy_tensor(target, source, *rest)
            return
        size, counts = int(rest[0]), self.get(rest[1])[self.on]
        require(np.isin(counts, (0, size)).all(), "the model copies all or nothing")
        data = np.zeros((len(counts), size), np.uint8)
        data[counts > 0] = self.memory.bytes[self.memory.locate(self.address(source)[self.on][counts > 0], size)]
        where = self.locate_shared(target, size, self.on)
        self.shared.bytes[where] = POISON
        self.started["cp"].append((where, data))

    def wait(self, kind, most_left):
        while len(self.groups[kind]) > most_left:
            for where, data in self.groups[kind].pop(0):
                require(kind == "cp" or (self.shared.bytes[where] == data).all(), "wgmma's operand was overwritten")
                self.shared.bytes[where] = data
        if kind == "wgmma" and not self.groups[kind] and not self.started[kind]:
            for names, sums in self.hidden_sums.items():
                self.put_words(names, sums)
            self.hidden_sums = {}

    def barrier(self, lane, address):
        key = lane // 32, int(self.address(address)[lane])
        require(key in self.shared.barriers, "an mbarrier is used before it is initialized")
        return self.shared.barriers[key]

    def do_mbarrier(self, op, *operands):
        lanes = np.flatnonzero(self.on)
        if "init" in op:
            self.locate_shared(operands[0], 8, self.on)
            require(operands[1] == "1", "the model's mbarriers wait for one thread")
            self.shared.barriers |= {(lane // 32, int(self.address(operands[0])[lane])): _Barrier() for lane in lanes}
            self.needs_proxy_fence = True
        elif "arrive" in op:
            for barrier in (self.barrier(lane, operands[1]) for lane in lanes):
                require(barrier.expected_bytes is None, "an mbarrier's last phase was never waited for")
                barrier.expected_bytes = int(operands[2])
        else:
            for lane in lanes[::32]:
                barrier = self.barrier(lane, operands[1])
                if barrier.phase == self.get(operands[2])[lane]:
                    require(sum(data.size for _, data in barrier.copies) == barrier.expected_bytes, "a wait never ends")
                    for where, data in barrier.copies:
                        self.shared.bytes[where] = data
                    barrier.phase, barrier.expected_bytes, barrier.copies = barrier.phase ^ 1, None, []
            self.put(operands[0], np.ones(len(self.on), bool))

    def copy_tensor(self, target, source, barrier):
        require(not self.needs_proxy_fence, "the copy engine needs fence.proxy.async to see an mbarrier")
        name, column, row = re.findall(r"%\w+", source)
        for lane in np.flatnonzero(self.on):
            tensor = list(self.parameters.values())[self.get(name, _U64)[lane]]
            data = tensor.box(self.memory, int(self.get(column)[lane]), int(self.get(row)[lane]))
            start = self.address(target)[lane]
            require(start % 1024 == 0, "a swizzled tile is misaligned")
            where = self.shared.locate(lane // 32, _swizzled(start, *data.shape))
            self.shared.bytes[where] = POISON
            self.barrier(lane, barrier).copies.append((where, data))

    def do_ldmatrix(self, op, targets, address):
        """Each eight lanes give the rows of one matrix, and then each lane holds a word of every matrix."""
        rows = self.shared.bytes[self.locate_shared(address, 16)]
        self.put_words(targets, np.ascontiguousarray(rows.view(_U32).reshape(self.count, 4, 32).swapaxes(1, 2)))

    def fragment(self, names):
        """Eight rows of 16 bytes from each register, side by side."""
        return np.concatenate([self.get(name).view(np.uint8).reshape(self.count, 8, 16) for name in names], 2)

    def add_product(self, sums, left, right, types):
        """Both operands are rows of bytes along the depth. A lane holds pairs of columns in rows 8 apart."""
        total, left_type, right_type = (_TYPES[name] for name in types)
        product = left.view(left_type).astype(float) @ right.view(right_type).astype(float).swapaxes(1, 2)
        index, lane = np.arange(sums.shape[1]), _LANE[:, None]
        own = product[:, lane // 4 + 8 * (index // 2 % 2), 2 * (lane % 4) + 8 * (index // 4) + index % 2]
        return np.ascontiguousarray(sums.view(total) + own.reshape(sums.shape).astype(total))

    def do_mma(self, op, targets, a, b, sums):
        left = np.concatenate([self.fragment(a[::2]), self.fragment(a[1::2])], 1)
        self.put_words(targets, self.add_product(self.words(sums), left, self.fragment(b), op[-4:-1]))

    def operand(self, descriptor, first_row, rows):
        """Where 32 bytes of each of these rows lie, by a wgmma descriptor."""
        bits = self.get(descriptor, _U64)
        require((bits == bits[0]).all() and int(bits[0]) >> 62 == 1, "the model has only the 128-byte swizzle")
        start, stride = (int(bits[0]) & 0x3FFF) << 4, (int(bits[0]) >> 32 & 0x3FFF) << 4
        addresses = _swizzled(start + first_row // 8 * stride, rows, 32, stride)
        return self.shared.locate(np.arange(self.count)[:, None, None], addresses)

    def do_wgmma(self, op, *operands):
        if "fence" in op:
            self.needs_wgmma_fence = False
            return
        require(not self.needs_wgmma_fence, "wgmma needs wgmma.fence first")
        require(not self.needs_proxy_fence, "wgmma needs fence.proxy.async to see what a thread stored")
        names, a, b, adds, *options = operands
        require(self.get(adds, _TYPES["pred"]).all() and options in ([], ["1", "1", "0", "0"]), "unmodelled options")
        places = self.operand(a, 16 * (self.warps[0] % 4), 16), self.operand(b, 0, 2 * len(names))
        sums = self.hidden_sums.get(tuple(names))
        if sums is None:
            sums = self.words(names)
            for name in names:
                del self.registers[name]
        left, right = (self.shared.bytes[where] for where in places)
        self.hidden_sums[tuple(names)] = self.add_product(sums, left, right, op[-3:])
        self.started["wgmma"] += zip(places, (left, right), strict=True)
