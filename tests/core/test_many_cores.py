"""More cores never plan fewer threads or a slower estimate: for the one formula, and for each operator that uses it."""

import functools
import itertools
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lowp
from lowp._cpu import models
from lowp._cpu.kernels import BYTES, TABLE
from lowp._cpu.ops import blocks, pace
from lowp._cpu.ops.blocks import CYCLES_PER_TASK, CYCLES_PER_THREAD, Cut, split
from lowp._cpu.ops.product.plan import Shape, plan_product, plan_stream
from lowp._cpu.program import Machine
from lowp._cpu.runtime.link import Image
from lowp._graph import build
from lowp._graph.model import Model
from lowp._graph.operators.attention import attend
from lowp._graph.operators.float_convolution import float_convolution
from lowp._graph.tensor import constant, placeholder
from lowp._spec.symbols import Assumptions, Trace

MIB, F32 = 1 << 20, np.float32
CORES = [*range(1, 20), 23, 24, 31, 32, 33, 48, 63, 64, 96, 128, 1024]
STAGE = lowp.FloatScale(2**-9, zero_point=3, dtype=np.int8)


def sizes(bits, least=1):
    """Spread evenly over magnitudes."""
    return st.integers(0, bits).flatmap(lambda top: st.integers(max(2**top // 2, least), max(2**top, least)))


def estimate(work):
    """Graham's bound on the time of equal tasks, when no thread idles while one is left to take."""
    if not work.tasks:
        return 0
    return Fraction(work.cycles, work.threads) + Fraction(work.cycles, work.tasks) * Fraction(
        work.threads - 1, work.threads
    )


def assert_scales(plans):
    """`plans` are blocks or dispatches, one for each of `CORES`."""
    for cores, work in zip(CORES, plans, strict=True):
        assert 1 <= work.threads <= min(cores, max(work.tasks, 1))
    for fewer, more in itertools.pairwise(plans):
        assert more.threads >= fewer.threads
        assert estimate(more) <= estimate(fewer)


CUTS = st.builds(Cut, sizes(20, 0), st.none() | sizes(20, 0), sizes(7), st.none() | sizes(9))
CHOICES = st.fixed_dictionaries(
    {"by_columns": st.booleans(), "least_tasks": sizes(4, 2), "polls_enough": st.booleans()}
)


@settings(max_examples=400)
@given(sizes(36), sizes(7, 0), CUTS, CUTS, CHOICES)
def test_the_formula_scales_and_keeps_its_limits(cycles, matrices, rows, columns, choices):
    plans = [split(cycles, cores, matrices, rows, columns, **choices) for cores in CORES]
    assert_scales(plans)
    pieces = matrices * -(-rows.size // rows.unit) * -(-columns.size // columns.unit)
    for cores, plan in zip(CORES, plans, strict=True):
        for cut, block in (rows, plan.rows), (columns, plan.columns):
            assert block % cut.unit == 0
            assert cut.most is None or block <= max(cut.most, cut.unit)
        # Whole units can halve the count of blocks along each axis.
        needed = max(
            min(cores, cycles // CYCLES_PER_THREAD), 0 if choices["polls_enough"] else cycles // CYCLES_PER_TASK
        )
        assert 4 * plan.tasks >= min(needed, pieces)


@settings(max_examples=40)
@given(st.lists(st.tuples(sizes(6, 0), sizes(12, 0), sizes(12, 0)), min_size=5, max_size=5), st.sampled_from(CORES))
def test_the_formula_takes_symbolic_sizes_with_no_guard(shapes, cores):
    def plan(matrices, m, n):
        return split(50 * matrices * m * n, cores, matrices, Cut(m, 256, 6, 24), Cut(n, unit=16), by_columns=n > m)

    trace, names = Trace(), ("matrices", "m", "n")
    symbolic = plan(*map(trace.symbol, names, shapes[0]))
    found = symbolic.rows, symbolic.columns, symbolic.tasks, symbolic.threads
    assert not trace.first.guards
    for shape in shapes:
        values, expected = Assumptions(trace, dict(zip(names, shape, strict=True))), plan(*shape)
        assert [*map(values.value, found)] == [expected.rows, expected.columns, expected.tasks, expected.threads]


@settings(max_examples=300)
@given(st.sampled_from(TABLE), sizes(5), sizes(14), sizes(15), sizes(14), st.booleans(), st.booleans())
def test_integer_products_scale(kernel, matrices, m, k, n, packs_b, wide):
    shape, micro = Shape(matrices, m, k, n, packs_b, wide or k > 8192), kernel.microkernels[BYTES]
    for plan in plan_product, plan_stream:
        assert_scales([plan(micro, shape, Machine(cores, MIB)) for cores in CORES])


@pytest.mark.parametrize("kernel", TABLE, ids=lambda kernel: kernel.name)
def test_a_transformers_layer_goes_on_gaining_to_64_cores(kernel):
    shape = Shape(1, 128, 1536, 384, packs_b=False, wide=False)
    times = [estimate(plan_product(kernel.microkernels[BYTES], shape, Machine(cores, MIB))) for cores in (8, 16, 64)]
    assert times[0] > times[1] > times[2]


def convolution(shape, **geometry):
    def graph(images, height, width):
        x = placeholder("x", [images, height, width, shape[3] * geometry.get("groups", 1)], np.uint8)
        return [x], build.convolution(x, constant(np.ones(shape, np.int8)), output=STAGE, padding="same", **geometry)

    return graph


def on_floats(function):
    def graph(*shape):
        x = placeholder("x", shape, F32)
        return [x], function(x)

    return graph


def gathering(batch, m, n):
    data, indices = placeholder("data", [batch, 9, n], F32), placeholder("indices", [m], np.int64)
    return [data, indices], build.gather(data, indices, 1)


@functools.cache
def block_arrays():
    return lowp.BlockWeights(np.ones((256, 700), np.int8), np.ones((8, 700), F32), block_size=32)._arrays


GRAPHS = {
    "direct": convolution((32, 5, 5, 3), stride=2),
    "winograd": convolution((128, 3, 3, 128)),
    "depthwise": convolution((320, 3, 3, 1), groups=320),
    "pointwise": convolution((200, 1, 1, 64)),
    "map": on_floats(abs),
    "along rows": on_floats(lambda x: build.reduce("sum", x, [2])),
    "down columns": on_floats(lambda x: build.reduce("sum", x, [1])),
    "transpose": on_floats(lambda x: build.transpose(x, (0, 2, 1))),
    "float product": on_floats(lambda x: build.matmul(x, build.transpose(x, (0, 2, 1)))),
    "pool": on_floats(lambda x: build.pool("max", build.reshape(x, (x.shape[0], 1, *x.shape[1:])), (1, 2))),
    "gather": gathering,
    "attention": lambda heads, tokens, _: on_floats(lambda x: attend(x, x, x, 0.125))(1, heads, 4 * tokens, 64),
    "float convolution": lambda *size: on_floats(lambda x: float_convolution(x, np.ones((200, 2, 2, 8), F32)))(
        *size, 8
    ),
    "block product": lambda a, b, _: on_floats(lambda x: build.block_product(x, block_arrays()))(a * b, 256),
}


@pytest.mark.parametrize("name", GRAPHS)
@settings(max_examples=20)
@given(shape=st.tuples(sizes(4), sizes(8, 2), sizes(9, 2)))
def test_a_graphs_operators_scale(name, shape):
    inputs, output = GRAPHS[name](*shape)
    model, arrays = Model(inputs, [output]), [np.broadcast_to(x.dtype.type(0), x.shape) for x in inputs]
    with mock.patch.object(models, "make_plan") as make_plan:
        for cores in CORES:
            model.plan(arrays, models.choose_kernel(None), Machine(cores, MIB))
    plans = [[dispatch for dispatch, _ in call.args[3]] for call in make_plan.call_args_list]
    assert plans[0]
    for dispatches in zip(*plans, strict=True):
        assert_scales(dispatches)


class Planned(Exception):
    pass


CALLS = {
    "row sums": lambda *shape: lowp.row_sums(np.empty(shape, np.int8)),
    "column sums": lambda *shape: lowp.column_sums(np.empty(shape, np.int8)),
    "requantize": lambda *shape: lowp.requantize(np.empty(shape, np.int32), STAGE),
    "small products": lambda a, b, c: lowp.matmul(*np.empty((2, a, b * c, 4, 4), np.int8)),
    "packing": lambda a, b, c: lowp.prepare(np.empty((b, a * c), np.int8)),
}


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=10)
@given(shape=st.tuples(sizes(4), sizes(9, 4), sizes(9, 4)))
def test_the_other_operators_scale(machine, name, shape):
    def give_up(image, program):
        raise Planned(*program.dispatches)

    plans = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Image, "__init__", give_up)
        for cores in CORES:
            machine(cores)
            with pytest.raises(Planned) as planned:
                CALLS[name](*shape)
            plans.append(planned.value.args[0])
    assert_scales(plans)


@pytest.mark.parametrize("cores", [1, 5, 64])
@pytest.mark.parametrize("shape", [(1, 1000, 3), (2, 3, 1000), (1, 333, 130)])
def test_the_smallest_tasks_and_the_code_that_polls_give_the_same_results(machine, monkeypatch, cores, shape):
    machine(cores)
    monkeypatch.setattr(blocks, "CYCLES_PER_THREAD", 1)
    monkeypatch.setattr(blocks, "CYCLES_PER_TASK", 50)
    monkeypatch.setattr(pace, "CYCLES_PER_TASK", 0)
    values = np.random.default_rng(0).integers(-99, 99, shape).astype(F32)
    expected = {
        "map": abs(values),
        "along rows": values.sum(2, keepdims=True),
        "down columns": values.sum(1, keepdims=True),
        "transpose": values.transpose(0, 2, 1),
        "pool": np.maximum(values[:, None, 1:], values[:, None, :-1]),
    }
    for name, result in expected.items():
        inputs, output = GRAPHS[name](*shape)
        np.testing.assert_array_equal(Model(inputs, [output]).run(values)[0], result, strict=True)
    data, indices = placeholder("data", shape, F32), placeholder("indices", [3], np.int64)
    (found,) = Model([data, indices], [build.gather(data, indices, 1)]).run(values, np.array([2, 0, 2]))
    np.testing.assert_array_equal(found, values[:, [2, 0, 2]], strict=True)
