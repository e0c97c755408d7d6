"""The native pool, gather and float product, against NumPy, on seeded shapes and strides."""

import sys
from fractions import Fraction

import isa_models
import numpy as np
import pytest
from child import in_child
from draws import Draw, with_strides
from guards import GuardedPolicy, guarded_memory
from workload import use_threads

from lowp._cpu import kernels, memory
from lowp._cpu.layout import Layout
from lowp._cpu.ops import blocks, gather, matmul, pool
from lowp._cpu.program import Array, Program
from lowp._cpu.python.bind import bind
from lowp._cpu.runtime import threads
from lowp._graph.primitives import fma
from lowp._spec.window import Window

F32 = np.float32
ODD_FLOATS = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 1e-42, 3e38], F32)
POOLINGS = [
    *((kind, dtype, dtype) for kind in ("sum", "max") for dtype in ("int8", "uint8", "int16", "int32", "int64", "f4")),
    *(("sum", dtype, "int32") for dtype in ("int8", "uint8")),
]


def run(lower, options, inputs, out):
    arrays = [Array.argument(Layout.of(array)) for array in (*inputs, out)]
    dispatches = lower(kernels.choose(None).isa, threads.this_machine(), *options, *arrays)
    assert bind(Program(arrays[-1].start, [array.start for array in arrays[:-1]], dispatches))(out, *inputs) is out
    return out


def assert_same_bits(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)
    assert (np.signbit(found) == np.signbit(expected))[expected == expected].all()


def values(draw, shape, dtype):
    if np.dtype(dtype).kind != "f":
        return draw.integers(-(2**62), 2**62 - 2, shape).astype(dtype)
    floats = ((draw.fractions(shape) - 0.5) * 2.0 ** draw.integers(-8, 8, shape)).astype(F32)
    odd = ODD_FLOATS[draw.integers(0, draw.choice((1, len(ODD_FLOATS) - 1)), shape)]
    return np.where(draw.fractions(shape) < draw.choice((0, 0, 0.02, 1)), odd, floats)


def placed(draw, array, is_input=True):
    return with_strides(array, draw.strides(array, may_repeat=is_input), draw.allocate)[0]


def check_pool(draw, kind, source, result):
    size, stride, dilation = ((draw.randint(1, most), draw.randint(1, most)) for most in (4, 3, 2))
    padding = tuple((draw.choice((0, 0, 1, 5)), draw.choice((0, 1, 2))) for _ in range(2))
    window = Window(size, stride, dilation, padding)
    lengths = [max(window.extent(axis, 1) - sum(padding[axis]), 0) + draw.choice((0, 0, 1, 9)) for axis in (0, 1)]
    x = placed(draw, values(draw, (draw.choice((0, 1, 1, 1, 2, 3)), *lengths, draw.size(300)), source))
    shape = len(x), window.outputs(0, lengths[0]), window.outputs(1, lengths[1]), x.shape[3]
    lowest = -np.inf if x.dtype == F32 else np.iinfo(result).min
    expected = np.full(shape, 0 if kind == "sum" else lowest, result)
    for line, pixel, row, column in np.ndindex(*shape[1:3], *size):
        top = line * stride[0] + row * dilation[0] - padding[0][0]
        left = pixel * stride[1] + column * dilation[1] - padding[1][0]
        if 0 <= top < lengths[0] and 0 <= left < lengths[1]:
            tap, so_far = x[:, top, left], expected[:, line, pixel]
            with np.errstate(all="ignore"):
                so_far[...] = so_far + tap if kind == "sum" else np.where(tap > so_far, tap, so_far)
    out = placed(draw, np.full(shape, 99, result), is_input=False)
    assert_same_bits(run(pool.lower, (kind, window), [x], out), expected)


def check_gather(draw, index_dtype):
    outer, index_shape, inner = ([draw.size(4) for _ in range(draw.randint(0, 2))] for _ in range(3))
    longest = draw.choice((outer, index_shape, index_shape, inner, inner))
    longest[-1:] = [draw.size(150)]
    choices = draw.size(127) + 1
    data = placed(draw, values(draw, (*outer, choices, *inner), draw.choice(("?", "i1", "i2", "f4", "i8"))))
    indices = placed(draw, np.array(draw.integers(0, choices - 1, index_shape), index_dtype))
    expected = data.take(indices, len(outer))
    out = placed(draw, np.ones_like(expected), is_input=False)
    assert_same_bits(run(gather.lower, [len(outer)], [data, indices], out), expected)
    if indices.size:
        limits = np.iinfo(index_dtype)
        wrong = [index for index in (-1, choices, limits.min, limits.max) if limits.min <= index <= limits.max]
        indices.flat[draw.randrange(indices.size)] = draw.choice([index for index in wrong if not 0 <= index < choices])
        with pytest.raises(IndexError, match="index"):
            run(gather.lower, [len(outer)], [data, indices], out)


def check_product(draw, a, b):
    expected = np.zeros((*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), F32)
    with np.errstate(all="ignore"):
        for k in range(a.shape[-1]):
            expected = fma(a[..., k, None], b[..., None, k, :], expected)
    blank = np.full_like(expected, 99)
    if blank.ndim > 2 and draw.chance(0.5):  # heads side by side
        blank = np.ascontiguousarray(blank.swapaxes(-2, -3)).swapaxes(-2, -3)
    assert_same_bits(run(matmul.lower, [], [a, b], with_strides(blank, blank.strides, draw.allocate)[0]), expected)


def check_random_product(draw):
    batch = [draw.size(3) for _ in range(draw.randint(0, 2))]
    m, k, n = draw.size(40), draw.size(40), draw.size(110)
    shapes = (
        [*(draw.choice((1, size, size)) for size in batch[draw.randint(0, 1) :]), *own] for own in ((m, k), (k, n))
    )
    check_product(draw, *(placed(draw, values(draw, shape, F32)) for shape in shapes))


@pytest.fixture
def eager_threads(machine, monkeypatch):
    """Even the smallest problem is shared among three."""
    machine(3)
    monkeypatch.setattr(blocks, "CYCLES_PER_THREAD", 1)


def test_pools(kernel, eager_threads):
    # Each pooling costs a compile, so the best kernel takes them all and the others take turns.
    turn = list(isa_models.testable()).index(kernel)
    for number, pooling in enumerate(POOLINGS[turn::7] if turn else POOLINGS):
        for seed in range(6):
            check_pool(Draw(100 * turn + 6 * number + seed), *pooling)


def test_gathers(kernel, eager_threads):
    turn, dtypes = list(isa_models.testable()).index(kernel), ["int64", "int32", "int16", "int8", "uint8"]
    for dtype in [dtypes[turn % 5]] if turn else dtypes:
        for seed in range(40):
            check_gather(Draw(f"{kernel}{dtype}{seed}"), dtype)


@pytest.mark.parametrize("dtype", ["i1", "i2", "f4", "i8"])
def test_a_table_takes_every_unsigned_byte(dtype):
    table, indices = values(Draw(0), (256,), dtype), np.arange(1003).astype(np.uint8)
    assert_same_bits(run(gather.lower, [0], [table, indices], np.empty(1003, dtype)), table[indices])


def test_products(kernel, eager_threads):
    for seed in range(40):
        check_random_product(Draw(f"{kernel}{seed}"))


@pytest.mark.parametrize("cores", [1, 2])
def test_attention_and_products_deeper_than_a_panel(kernel, machine, cores):
    machine(cores)
    draw = Draw(cores)
    for tokens in (1, 13, 32):
        query, key = (draw.fractions((tokens, 3, 32)).astype(F32).swapaxes(0, 1) for _ in range(2))
        check_product(draw, query, key.swapaxes(1, 2))
        check_product(draw, draw.fractions((3, tokens, tokens)).astype(F32), key)
    for m, k, n in [(3, 750, 53)] if cores == 1 else [(300, 3, 17), (2, 9, 1100)]:
        a, b = (draw.fractions(shape).astype(F32) for shape in ((m, k), (k, n)))
        check_product(draw, a, b)
        check_product(draw, a, np.asfortranarray(b))


def test_each_step_of_a_product_rounds_once(kernel):
    # The exact sum is just under a tie, which it would become in float64.
    a, b = np.array([[1 + 2**-23, 1 + 2**-23]], F32), np.array([[1], [2**-24 - 2**-47]], F32)
    assert sum(Fraction(float(x)) * Fraction(float(y)) for x, y in zip(a[0], b[:, 0], strict=True)) < 1 + 3 * 2**-24
    assert run(matmul.lower, [], [a, b], np.empty((1, 1), F32)) == F32(1 + 2**-23)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@in_child
def test_nothing_past_an_array_is_touched():
    blocks.CYCLES_PER_THREAD = 1
    for turn, name in enumerate(isa_models.testable()):
        isa_models.select(name, pytest.MonkeyPatch())
        for end in ("first", "last"):
            memory.policy = GuardedPolicy(end)
            use_threads(2)
            for seed in range(12):
                print(name, end, seed, flush=True)
                draw = Draw(f"{name}{end}{seed}", allocate=guarded_memory(end))
                check_pool(draw, *POOLINGS[turn % len(POOLINGS)])
                check_gather(draw, ["int64", "int32", "int16", "int8", "uint8"][turn % 5])
                check_random_product(draw)
