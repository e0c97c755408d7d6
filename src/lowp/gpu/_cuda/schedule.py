"""A product as a list of kernel launches. Pure arithmetic: nothing here touches a device.

The product kernels take only padded rows, so an operand that lacks the padding is first copied to scratch memory, and
so is a result, afterwards. A layer's B needs neither.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from lowp._spec.problem import Problem
from lowp._spec.stages import Accumulator, CodeStage, FixedPoint
from lowp.gpu._cuda import packing
from lowp.gpu._cuda.driver import Chip
from lowp.gpu._cuda.float_kernel import FloatKernel
from lowp.gpu._cuda.frame import MOST_BLOCKS, grid_of
from lowp.gpu._cuda.launch import Argument, KernelLaunch, Pointer, TensorMap
from lowp.gpu._cuda.plain_kernels import TABLE_NAMES, THREADS, CopyKernel, FinishKernel, LineSums, spread
from lowp.gpu._cuda.ptx import WARP_THREADS
from lowp.gpu._cuda.tensor_kernel import TensorKernel, column_table
from lowp.gpu._cuda.tensor_tiles import TensorTile, choose_tensor_tile
from lowp.gpu._plan import BoxedProduct, FloatProblem, flip_of
from lowp.gpu._tiles import Capacity, Tile, choose_tile
from lowp.gpu._views import BATCH, BoxBlock, K, M, N, ceil_div, result_blocks, round_up

# The kernels count rows in 31 bits, and the bytes of one row in 32.
MOST_ROWS = 2**31 - 1024
MOST_COLUMNS = 2**28
# So many products of a uint8 and an int8 are sure to fit int32.
SLAB_DEPTH = 2**16

# What a block may have on any chip, without asking for more.
_BLOCK_THREADS = 1024
_BLOCK_SHARED_BYTES = 48 * 1024

A, B, C, OUT = map(Pointer, range(4))
_BYTE_TYPES = {"float16": "f16", "int8": "s8", "uint8": "u8"}


def arrange(b: np.ndarray) -> np.ndarray:
    """A layer's B as the kernels read it: packed for the tensor cores, or for float32, only padded."""
    if b.dtype.itemsize < 4:
        return packing.pack(b)
    k, n = b.shape
    padded = np.zeros((packing.pitch_of(k, 4) // 4, round_up(n, 4)), np.float32)
    padded[:k, :n] = b
    return padded


def copy_launch(
    source: Pointer, out: Pointer, itemsize: int, shape: Sequence[int], strides: Sequence[int], padded: Sequence[int]
) -> KernelLaunch:
    """Copies a stack of matrices, whose strides are in bytes, to a dense one of the shape `padded`."""
    if padded[0] * padded[1] > MOST_ROWS or padded[2] > MOST_COLUMNS:
        raise ValueError(_too_large(f"an array of shape {tuple(shape)}"))
    grid, sizes = spread(*padded)
    steps = dict(zip(("matrix_stride", "row_stride", "column_stride"), strides, strict=True))
    arguments: dict[str, Argument] = {"source": source, "out": out, "source_rows": shape[1], "source_columns": shape[2]}
    return KernelLaunch(CopyKernel(itemsize), grid, {**arguments, **sizes, **steps})


def _too_large(what: str) -> str:
    return f"{what} is past CUDA's limits of {MOST_ROWS} rows in all and {MOST_COLUMNS} columns; work on smaller pieces"


class LaunchSchedule:
    """The launches of one product, in order.

    Their `Pointer`s index a run's addresses: those of a, b, c and the result, and then one for each of `extras`.
    """

    def __init__(self, product: BoxedProduct, chip: Chip) -> None:
        self.launches: list[KernelLaunch] = []
        self.extras: list[int | np.ndarray] = []  # the size of a scratch buffer, or the values of a constant one
        self.overflow_flag: Pointer | None = None
        self._product = product
        self._m, self._k, self._n = product.box[M:]
        self._itemsize = product.a.dtype.itemsize
        self._pitch = packing.pitch_of(self._k, self._itemsize)
        self._a_rows = math.prod(product.a.shape[:-1])
        self._b_matrices = math.prod(product.b.shape[:-2])
        self._out_rows = math.prod(product.box[:K])

        batch, float32 = math.prod(product.box[:M]), self._itemsize == 4
        self.tile: Tile | TensorTile
        if float32:
            nearly_all = chip.multiprocessors * 10 // 11
            capacity = Capacity(_BLOCK_THREADS, _BLOCK_SHARED_BYTES, busy_workgroups=nearly_all)
            self.tile = choose_tile(capacity, batch, self._m, self._k, self._n, floats=True)
        else:
            self.tile = choose_tensor_tile(chip.multiprocessors, batch, self._m, self._n, hopper=chip.hopper)
        # The rows that each matrix of B has as the kernel reads it, and the pitch of what the kernel writes.
        self._b_rows = self._pitch // 4 if float32 else round_up(self._n, packing.COLUMN_GROUP)
        self._out_pitch = round_up(self._n, 4 if float32 else packing.RUN)

        if not product.nbytes:
            return
        rows = max(self._out_rows, self._b_matrices * max(self._b_rows, self._k))
        if rows > MOST_ROWS or max(self._k, self._n) > MOST_COLUMNS:
            raise ValueError(_too_large(f"the product of a {product.a.shape} and b {product.b.shape}"))
        self._a = self._padded(A, (1, self._a_rows, self._k), (1, self._a_rows, self._pitch // self._itemsize))
        self._b = B if product.prepared else self._arranged_b()
        if isinstance(product.problem, FloatProblem):
            self._floats(product.problem)
        elif self._fuses(product.problem):
            self._fused_integers(product.problem)
        else:
            self._finished_integers(product.problem)

    def _extra(self, extra: int | np.ndarray) -> Pointer:
        self.extras.append(extra)
        return Pointer(OUT.place + len(self.extras))

    def _padded(self, source: Pointer, shape: tuple[int, int, int], padded: tuple[int, int, int]) -> Pointer:
        if shape == padded:
            return source
        size = self._itemsize
        _, rows, columns = shape
        out = self._extra(math.prod(padded) * size)
        self.launches.append(
            copy_launch(source, out, size, shape, (rows * columns * size, columns * size, size), padded)
        )
        return out

    def _arranged_b(self) -> Pointer:
        """Adds the launches that do on the device what `arrange` does for a layer."""
        shape = self._b_matrices, self._k, self._n
        matrices, k, n = shape
        if self._itemsize == 4:
            return self._padded(B, shape, (matrices, self._b_rows, self._out_pitch))
        whole_words = round_up(n, 4 // self._itemsize)
        source = self._padded(B, shape, (matrices, k, whole_words)) if k else B
        out, kernel = self._extra(matrices * self._b_rows * self._pitch), packing.PackKernel(self._itemsize)
        across, down = kernel.blocks(k, n)
        arguments: dict[str, Argument] = {"b": source, "out": out, "k": k, "n": whole_words, "pitch": self._pitch}
        arguments |= {"across": across, "down": down, "flip": flip_of(self._product.b.dtype) * 0x01010101}
        self.launches.append(KernelLaunch(kernel, (across * down * matrices, 1, 1), arguments))
        return out

    def _blocks(self) -> Iterator[tuple[BoxBlock, dict[str, int], dict[str, int]]]:
        """Parts of the batch that each fit a grid, with the first row of each stack and the steps between matrices."""
        box, views = self._product.box, self._product.views
        outer_axes = box[:BATCH]
        steps = (*[1] * len(outer_axes), MOST_BLOCKS, self._m, max(self._k, 1), self._n)

        def in_rows(a: int, b: int, out: int) -> dict[str, int]:
            k = max(self._k, 1)  # with no depth, the operands' strides are zero
            return {"a": a // k, "b": b // (k * self._n) * self._b_rows, "out": out // self._n}

        stacks = views["a"], views["b"], views["out"]
        between = {f"{name}_step": rows for name, rows in in_rows(*(view.strides[BATCH] for view in stacks)).items()}
        for block in result_blocks(box, steps):
            yield block, in_rows(*(view.start(block.corner) for view in stacks)), between

    def _multiply(
        self,
        kernel: FloatKernel | TensorKernel,
        out: Pointer,
        itemsize: int,
        options: dict[str, Argument],
        depth: range | None = None,
    ) -> None:
        """Adds the launches of a product kernel, over these bytes of the depth or else all of it."""
        tile = kernel.tile
        pitch = self._pitch
        depth = depth or range(self._pitch)
        b_pitch = 4 * self._out_pitch if isinstance(kernel, FloatKernel) else pitch
        for block, first, between in self._blocks():
            batch = block.extent[BATCH]
            grid, group = grid_of(batch, ceil_div(self._m, tile.rows), ceil_div(self._n, tile.columns))
            a = self._a.plus(first["a"] * pitch + depth.start)
            b = self._b.plus(first["b"] * b_pitch + depth.start)
            arguments: dict[str, Argument] = {
                "a": a,
                "b": b,
                "out": out.plus(first["out"] * self._out_pitch * itemsize),
                "m": self._m,
                "n": self._out_pitch,
                "depth": len(depth) // 4 if isinstance(kernel, FloatKernel) else len(depth),
                "pitch": pitch,
                "group": group,
                "a_map": TensorMap(a, (batch - 1) * between["a_step"] + self._m, len(depth), pitch, tile.rows),
                "b_map": TensorMap(b, (batch - 1) * between["b_step"] + self._b_rows, len(depth), pitch, tile.columns),
            }
            if c := self._product.views.get("c"):
                arguments["c"] = C.plus(c.start(block.corner) * c.itemsize)
            self.launches.append(KernelLaunch(kernel, grid, {**arguments, **between, **options}))

    def _multiply_into_result(self, kernel: FloatKernel | TensorKernel, options: dict[str, Argument]) -> None:
        """The kernel writes whole runs of columns, so a result with ragged rows goes through scratch."""
        size = self._product.dtype.itemsize
        if self._out_pitch == self._n:
            self._multiply(kernel, OUT, size, options)
            return
        padded, shape = self._extra(self._out_rows * self._out_pitch * size), (1, self._out_rows, self._n)
        self._multiply(kernel, padded, size, options)
        self.launches.append(copy_launch(padded, OUT, size, shape, (0, self._out_pitch * size, size), shape))

    def _floats(self, problem: FloatProblem) -> None:
        c, with_c = self._product.views["c"], problem.c_shape is not None
        options: dict[str, Argument] = {"alpha": problem.alpha, "beta": problem.beta, "c_columns": self._n}
        for name, axis in ("batch", BATCH), ("row", M), ("column", N):
            options[f"c_{name}_stride"] = c.strides[axis] * c.itemsize
        if isinstance(self.tile, TensorTile):
            self._multiply_into_result(TensorKernel(self.tile, "f16", itemsize=2, with_c=with_c), options)
        else:
            self._multiply_into_result(FloatKernel(self.tile, with_c), options)

    def _integer_kernel(self, itemsize: int, *, row_sums: bool) -> TensorKernel:
        assert isinstance(self.tile, TensorTile)
        return TensorKernel(self.tile, _BYTE_TYPES[self._product.a.dtype.name], itemsize, row_sums)

    def _fuses(self, problem: Problem) -> bool:
        """Whether the product kernel can do all the work: 32 bits suffice, and only columns differ in their terms."""
        product, stage = self._product, problem.output
        if isinstance(stage, FixedPoint):
            suits = stage.rounding == "double" and stage.dtype.itemsize == 1 and np.min(stage.right_shift) >= 0
        else:
            suits = isinstance(stage, Accumulator) and stage.dtype.itemsize == 4
        by_columns = not any(any(product.views[name].strides[:N]) for name in TABLE_NAMES)
        has_column_sums = product.prepared or problem.a_zero_point.is_zero
        return bool(suits) and by_columns and has_column_sums and not problem.may_overflow

    def _fused_integers(self, problem: Problem) -> None:
        product, stage = self._product, problem.output
        terms = {name: values.reshape(-1).astype(np.int64) for name, values in product.table.items()}
        constant, b_zero_point = terms["bias"], terms["b_zero_point"]
        if product.column_sums is not None:
            constant = constant - terms["a_zero_point"] * (product.column_sums - self._k * b_zero_point)
        table = column_table(self._n, constant, b_zero_point, terms["multiplier"], terms["right_shift"])
        options: dict[str, Argument] = {"table": self._extra(table)}
        if isinstance(stage, FixedPoint):
            options["zero_point"] = stage.zero_point
            options["lowest"], options["highest"] = stage._code_limits
        kernel = self._integer_kernel(stage.dtype.itemsize, row_sums=bool(b_zero_point.any()))
        self._multiply_into_result(kernel, options)

    def _line_sums(self, source: Pointer, lines: int, byte_type: str) -> Pointer:
        out = self._extra(8 * lines)
        arguments: dict[str, Argument] = {"source": source, "out": out, "lines": lines, "pitch": self._pitch}
        blocks = ceil_div(lines, THREADS // WARP_THREADS)
        self.launches.append(KernelLaunch(LineSums(byte_type), (blocks, 1, 1), arguments))
        return out

    def _finished_integers(self, problem: Problem) -> None:
        """Tensor cores give bare sums, and a plain kernel does the rest."""
        product, stage = self._product, problem.output
        starts = range(0, self._pitch, SLAB_DEPTH)
        slab_bytes = 4 * self._out_rows * self._out_pitch
        sums, no_terms = self._extra(len(starts) * slab_bytes), self._extra(column_table(self._n))
        for slab, start in enumerate(starts):
            depth = range(start, min(start + SLAB_DEPTH, self._pitch))
            kernel = self._integer_kernel(4, row_sums=False)
            self._multiply(kernel, sums.plus(slab * slab_bytes), 4, {"table": no_terms}, depth)

        a_sums = b_sums = None
        if product.table["b_zero_point"].any():
            a_sums = self._line_sums(self._a, self._a_rows, _BYTE_TYPES[product.a.dtype.name])
        if product.column_sums is not None:
            b_sums = self._extra(packing.shuffle(product.column_sums))
        elif not problem.a_zero_point.is_zero:
            b_sums = self._line_sums(self._b, self._b_matrices * self._b_rows, "s8")

        arrays = [np.zeros(1, np.int32), *(product.table[name].reshape(-1) for name in TABLE_NAMES)]
        table, ends = self._extra(np.concatenate(arrays)), np.cumsum([len(array) for array in arrays]).tolist()
        self.overflow_flag = table if problem.may_overflow else None
        options: dict[str, Argument] = {"table": table, "k": self._k, "itemsize": stage.dtype.itemsize}
        options |= {"slabs": len(starts), "slab_bytes": slab_bytes, "sums_pitch": self._out_pitch}
        options["lowest_sum"], options["highest_sum"] = stage._sum_limits
        if isinstance(stage, CodeStage):
            options["lowest"], options["highest"] = stage._code_limits
        finish = FinishKernel(stage.rounding if isinstance(stage, CodeStage) else None)

        for block, first, between in self._blocks():
            arguments: dict[str, Argument] = {
                "sums": sums.plus(4 * first["out"] * self._out_pitch),
                "out": OUT.plus(first["out"] * self._n * stage.dtype.itemsize),
                "a_sums": a_sums.plus(8 * first["a"]) if a_sums else 0,
                "b_sums": b_sums.plus(8 * first["b"]) if b_sums else 0,
            }
            for name, start in zip(TABLE_NAMES, ends[:-1], strict=True):
                view = product.views[name]
                arguments[f"{name}_start"] = start + view.start(block.corner)
                for axis_name, axis in ("matrix", BATCH), ("row", M), ("column", N):
                    arguments[f"{name}_{axis_name}_stride"] = view.strides[axis]
            grid, sizes = spread(block.extent[BATCH], self._m, self._n)
            self.launches.append(KernelLaunch(finish, grid, {**arguments, **sizes, **between, **options}))
