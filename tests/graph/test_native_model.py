"""What a `Model` promises beyond its results: its steps, its caches, its errors and its threads."""

import gc
import signal
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from child import in_child

import lowp
from lowp._cpu.llvm import jit
from lowp._cpu.ops.rows.driver import row_kernel
from lowp._cpu.ops.rows.sequel import layer_then_rows
from lowp._graph import build, functions
from lowp._graph.model import Model
from lowp._graph.sizes import Trace
from lowp._graph.tensor import Source, constant, labelled, placeholder

RNG = np.random.default_rng(0)


def rows_model(function, width=48, dtype=np.float32):
    trace = Trace()
    x = placeholder("x", [trace.symbol("rows", 4), width], dtype)
    return Model([x], function(x), trace)


def kinds(model, *arrays):
    return [step.kernel.partition(" ")[2] for step in model.explain(*arrays)]


def test_a_chain_is_one_step_and_a_range_joins_its_producer():
    def layer(x):
        with labelled(Source("norm", "LayerNormalization")):
            y = functions.layer_norm(functions.softmax(x) + x, 2, 3, 1e-5)
        return functions.dynamic_quantize(y)[:1]

    model, x = rows_model(layer), RNG.random((2000, 48), np.float32)
    assert kinds(model, x) == ["reduce", "reduce", "map"]
    first, *_ = model.explain(x)
    assert first.native
    assert first.operators == (Source("norm", "LayerNormalization"),)


def test_each_step_is_given_its_own_time(monkeypatch):
    model = rows_model(lambda x: functions.dynamic_quantize(functions.softmax(x))[:1])
    x = RNG.random((2000, 48), np.float32)
    assert [0 <= step.seconds < np.inf for step in model.explain(x)] == [True] * 3
    monkeypatch.setattr("lowp._cpu.models.time_steps", lambda *_: [3.0, 1.0, 2.0])
    assert [step.seconds for step in model.explain(x)] == [3, 1, 2]


def test_views_pads_and_widening_cost_no_step():
    x = placeholder("x", [1, 8, 8, 16], np.int8)
    planes = build.transpose(x, (0, 3, 1, 2)) + 1
    padded = build.pad(build.transpose(planes, (0, 2, 3, 1)), [(0, 0), (1, 1), (1, 1), (0, 0)], 0)
    y = build.convolution(padded, constant(np.ones((16, 3, 3, 16), np.int8)), output=lowp.FloatScale(0.01))
    model = Model([x], [build.reshape(build.pool("sum", y.cast(np.int32), (8, 8)), [16])])
    assert kinds(model, np.ones(x.shape, np.int8)) == ["map", "convolution", "pool"]


def test_layers_write_straight_into_a_concatenation():
    x, w = placeholder("x", [2, 5, 6, 7], np.int8), RNG.integers(-9, 9, (3, 1, 1, 7), np.int8)
    stage, images = lowp.FloatScale(0.05, dtype=np.int8), RNG.integers(-99, 99, x.shape, np.int8)
    y = build.convolution(x, constant(w), output=stage)
    planes = [build.transpose(part, (0, 3, 1, 2)) for part in (x + 1, y, build.pool("max", x, (1, 1)), y)]
    model = Model([x], [build.transpose(build.concatenate(planes, 1), (0, 2, 3, 1))])
    assert sorted(kinds(model, images)) == ["convolution", "copy", "map", "pool"]
    expected = lowp.conv2d(images, w, output=stage)
    np.testing.assert_array_equal(model.run(images)[0], np.concatenate([images + 1, expected, images, expected], 3))


def test_equal_layers_share_code_but_not_constants():
    def layers(x):
        for weights, scale in zip(every_weight, (0.01, 0.02), strict=True):
            x = build.product(x, constant(weights), output=lowp.FloatScale(scale, dtype=np.int8)) + int(100 * scale)
        return [x]

    every_weight, x = RNG.integers(-9, 9, (2, 48, 48), np.int8), RNG.integers(-99, 99, (7, 48), np.int8)
    first = lowp.matmul(x, every_weight[0], output=lowp.FloatScale(0.01, dtype=np.int8))
    expected = lowp.matmul(first + 1, every_weight[1], output=lowp.FloatScale(0.02, dtype=np.int8)) + 2
    before = set(jit._units)
    np.testing.assert_array_equal(rows_model(layers, dtype=np.int8).run(x)[0], expected)
    assert len([key for key in set(jit._units) - before if key[0] in (row_kernel, layer_then_rows)]) <= 1


def test_new_lengths_compile_nothing_and_keep_memory_flat():
    model, x = rows_model(lambda x: [functions.softmax(x, 0), *functions.dynamic_quantize(x)]), np.ones((300, 48), "f4")
    model.run(x)
    before, held = len(jit._units), []
    tracemalloc.start()
    try:
        for lengths in range(50), range(50, 300):
            for length in lengths:
                model.run(x[:length])
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert len(jit._units) == before
    assert held[1] < held[0] + 50_000


def test_any_layout_goes_in_and_fresh_arrays_come_out():
    table = constant(np.arange(3.0), np.float32)
    model, x = rows_model(lambda x: [x, x, (y := x * 2), y, table]), RNG.random((5, 48), np.float32)
    for given in x, np.asfortranarray(x), x.astype(x.dtype.newbyteorder()), np.repeat(x, 2, 1)[:, ::2], x:
        results = model.run(given)
        for found, expected in zip(results, [x, x, 2 * x, 2 * x, table.value], strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)
            assert found.flags.owndata
        assert len(set(map(id, results))) == len(results)
    with pytest.raises(ValueError, match="does not hold"):
        model.run(x[:, :5])
    assert Model([], [table]).run()[0].tolist() == [0, 1, 2]


def test_a_bad_index_and_an_overflow_say_which():
    model = rows_model(lambda x: [build.gather(constant(np.arange(9, dtype=np.int32)), x)], 1, np.int32)
    assert model.run(np.int32([[8]]))[0].item() == 8
    with pytest.raises(IndexError, match="from 0 to 8, but is 9"):
        model.run(np.int32([[9]]))
    weights = constant(np.full((600, 1), 127, np.int8))
    model = rows_model(lambda x: [build.product(x, weights)], 600, np.int16)
    assert model.run(np.ones((1, 600), np.int16))[0].item() == 600 * 127
    with pytest.raises(OverflowError, match="int32"):
        model.run(np.full((1, 600), 32767, np.int16))


def test_threads_share_a_model_while_their_number_changes(machine):
    machine(2)
    model = rows_model(lambda x: [x - build.reduce("max", x, [0, 1])])

    def work(seed):
        x = np.random.default_rng(seed).random((1000 * (seed % 5) + 1, 48), np.float32)
        lowp.set_num_threads(1 + seed % 2)
        return all(np.array_equal(model.run(x)[0], x - x.max()) for _ in range(5))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(40)))


def test_the_kernel_is_the_chosen_one(kernel):
    (step,) = rows_model(lambda x: [x]).explain(np.ones((1, 48), np.float32))
    assert step.kernel == f"{kernel} copy"


@pytest.mark.skipif(sys.platform == "win32", reason="needs setitimer")
@in_child
def test_ctrl_c_ends_a_long_run():
    model = rows_model(lambda x: [build.reduce("sum", functions.exp(x * build.transpose(x, (1, 0))), [1])], 1)
    model.run(np.ones((2, 1), np.float32))
    x = np.ones((3_000_000, 1), np.float32)  # hours of work
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    with pytest.raises(KeyboardInterrupt):
        model.run(x)


def test_an_output_of_another_input_is_refused():
    x, stranger = (placeholder(name, [4], np.float32) for name in ("x", "stranger"))
    with pytest.raises(ValueError, match="stranger"):
        Model([x], [x + stranger]).run(np.ones(4, np.float32))
