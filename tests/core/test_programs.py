"""Programs: chaining dispatches, late values, and the checks on records and signatures."""

from __future__ import annotations

import itertools

import numpy as np
import oracle
import pytest
from draws import Draw
from hypothesis import given
from hypothesis import strategies as st

import lowp
from lowp._cpu import kernels, memory, programs
from lowp._cpu.kernels.copy import Copy, Matrix, copier
from lowp._cpu.layout import Layout
from lowp._cpu.llvm.ir import Module
from lowp._cpu.llvm.records import Integer, Pointer, Record, Signature
from lowp._cpu.ops import product
from lowp._cpu.program import Argument, Array, Code, Dispatch, Number, Program, Scratch, Task, Temporary
from lowp._cpu.python import calls, objects
from lowp._cpu.python.bind import bind, locate
from lowp._cpu.runtime import threads
from lowp._cpu.runtime.link import Image
from lowp._spec.problem import check_product

INT8, STAGE = np.dtype(np.int8), lowp.FloatScale(2**-10, zero_point=3)


def chain(layers, rows):
    """One program for layers that each feed the next."""
    widths = [layers[0]._weights.shape[0], *(layer._weights.shape[1] for layer in layers)]
    layouts = [Layout.contiguous((rows, width), INT8) for width in widths]
    inner = [Array(Temporary(layout.nbytes), layout) for layout in layouts[1:-1]]
    arrays, dispatches = [Array.argument(layouts[0]), *inner, Array.argument(layouts[-1])], []
    for layer, (x, y) in zip(layers, itertools.pairwise(arrays), strict=True):
        problem = check_product(lowp.Spec(x.layout.shape, INT8), layer._weights, 0, layer._stage)
        epilogue, packed = programs.constant_epilogue(problem, layer._product.late.terms), layer._product.packed
        dispatches.append(
            product.arrays.lower(layer._product.kernel, threads.this_machine(), x, packed, epilogue, y).dispatch
        )
    return Program(arrays[-1].start, [arrays[0].start], dispatches, overflow_message=programs.overflow_message(problem))


@pytest.mark.parametrize("cores", [1, 3])
def test_one_call_runs_a_chain_of_layers_in_two_temporaries(kernel, machine, cores):
    machine(cores)
    draw, widths = Draw(cores), [70, 256, 256, 2, 256, 256, 33]
    weights = [draw.eight_bit(shape) for shape in itertools.pairwise(widths)]
    program = chain([lowp.prepare(b, output=STAGE) for b in weights], rows=300)
    image, call = Image(program), bind(program)
    assert image.threads == cores
    assert image.seats_at - image.arena_at < 2.1 * 300 * 256
    for _ in range(5):
        expected = a = draw.eight_bit((300, 70), np.int8)
        for b in weights:
            expected = oracle.matmul(expected, b, output=STAGE)
        oracle.assert_same(call(None, a), expected)


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 9), st.integers(1, 5)), max_size=12))
def test_buffers_share_memory_only_at_different_times(buffers):
    sizes = {key: size for key, (size, _, _) in enumerate(buffers)}
    lives = {key: range(start, start + length) for key, (_, start, length) in enumerate(buffers)}
    offsets, total = memory.share(sizes, lives)
    used = [(time, offsets[key] + byte) for key in sizes for time in lives[key] for byte in range(sizes[key])]
    assert len(used) == len(set(used))
    assert max((byte + 1 for _, byte in used), default=0) <= total <= sum(sizes.values())


@pytest.fixture
def plans(monkeypatch):
    """The programs that have been bound."""
    bound = []
    monkeypatch.setattr(calls, "bind", lambda program, team: bound.append(program) or bind(program, team))
    return bound


@pytest.mark.parametrize("prepared", [False, True])
def test_new_zero_points_stages_and_biases_need_no_new_plan(plans, prepared):
    draw = Draw(0)
    a, b = draw.eight_bit((9, 40), np.uint8), draw.eight_bit((40, 21), np.int8)
    layer = lowp.prepare(b)
    for turn in range(1, 40):
        options = {"a_zero_point": turn, "output": lowp.FloatScale(draw.fractions((21,)) / 999, zero_point=turn)}
        if not prepared:
            options |= {"b_zero_point": turn, "bias": draw.integers(-9999, 9999, (21,))}
        found = layer(a, **options) if prepared else lowp.matmul(a, b, **options)
        oracle.assert_same(found, oracle.matmul(a, b, **options))
        if turn == 1:
            plans.clear()
    assert not plans


def test_a_zero_point_past_the_planned_range_gets_a_plan_of_its_own():
    a, b = np.full((2, 8000), 255, np.uint8), np.full((8000, 3), 127, np.int8)
    layer = lowp.prepare(b)
    assert (layer(a, a_zero_point=5) == 8000 * 250 * 127).all()
    with pytest.raises(OverflowError):
        layer(a, a_zero_point=-30000)
    for zero_point in (2**15, 2**70):
        with pytest.raises(ValueError, match="a_zero_point"):
            layer(a, a_zero_point=zero_point)


@pytest.mark.parametrize("cores", [1, 3])
def test_row_counts_share_plans(kernel, machine, plans, cores):
    machine(cores, 64 << 10)
    a, b = Draw(1).eight_bit((512, 200)), Draw(2).eight_bit((200, 70))
    layer, expected = lowp.prepare(b, a_zero_point=7), oracle.matmul(a, b, a_zero_point=7)
    plans.clear()
    for m in range(129, 513):
        oracle.assert_same(layer(a[:m]), expected[:m])
    oracle.assert_same(layer(a.reshape(2, 1, 256, 200)), expected.reshape(2, 1, 256, 70))
    assert len(plans) == 8


def test_rows_that_are_unevenly_spaced_are_not_taken_for_a_matrix():
    a, b = Draw(1).eight_bit((4, 6, 8)), Draw(2).eight_bit((8, 5))
    layer = lowp.prepare(b)
    for x in (a[:2], a[:, :3], a[::2], a[:, ::2], a[:2].swapaxes(0, 1)):
        oracle.assert_same(layer(x), oracle.matmul(x, b))
    with pytest.raises(ValueError, match="out must have"):
        layer(a[:2], out=np.empty((6, 2, 5), np.int32))


def test_a_batch_that_shares_b_but_not_its_zero_point_is_not_taken_for_a_matrix():
    a, b, zero_points = Draw(1).eight_bit((3, 4, 8)), Draw(2).eight_bit((8, 5)), np.arange(3).reshape(3, 1, 1)
    oracle.assert_same(lowp.matmul(a, b, b_zero_point=zero_points), oracle.matmul(a, b, b_zero_point=zero_points))


class Pair(Record):
    count: Integer
    place: Pointer


class Use(Signature):
    pair: Pair
    place: Pointer
    count: Integer


@pytest.mark.parametrize(
    ("fields", "message"), [({"count": 1}, "needs place"), ({"count": 1, "place": None, "palce": 2}, "has no palce")]
)
def test_a_field_that_is_unset_or_misspelt_is_an_error(fields, message):
    with pytest.raises(TypeError, match=message):
        Pair(**fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"count": None, "place": None},
        {"count": 1.5, "place": None},
        {"count": Scratch(1), "place": None},
        {"count": 1, "place": 4096},
        {"count": 1, "place": Number(0, 1)},
    ],
)
def test_a_field_takes_only_its_own_kind_and_never_an_address(fields):
    task = type("PairTask", (Task,), {"__annotations__": {"job": "Pair"}, "__module__": __name__})
    with pytest.raises(TypeError, match="cannot hold"):
        Image(Program(Argument(), [], [Dispatch(None, task, Pair(**fields), 1, 1, 1)]))


def test_a_native_call_checks_names_and_types():
    use = Use.define(Module())
    use(**use.arguments)
    for change, message in (
        ({"place": use.count}, "place must be ptr"),
        ({"pair": use.place}, "pair must be Pair"),
        ({"pair": Matrix.at(use.place)}, "pair must be Pair"),
        ({"cuont": 1}, "has no cuont"),
    ):
        with pytest.raises(TypeError, match=message):
            use(**use.arguments | change)
    with pytest.raises(TypeError, match="not mutable"):
        use.pair.count = 1
    assert locate(Code(copier, kernels.best().isa), Copy.__name__)
    with pytest.raises(LookupError, match="Use"):
        locate(Code(copier, kernels.best().isa), Use.__name__)


@pytest.mark.parametrize("name", ["TYPE", "DATA", "AXES", "SHAPE", "DTYPE", "FLAGS", "BYTE_ORDER", "TYPE_NUMBER"])
def test_an_unknown_layout_of_numpys_objects_is_refused(monkeypatch, name):
    objects.check_offsets()
    monkeypatch.setattr(objects, name, getattr(objects, name) + 8)
    with pytest.raises(RuntimeError, match="lays its arrays out"):
        objects.check_offsets()
