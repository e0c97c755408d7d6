"""A `Model` against the graph's definition, bit for bit."""

import functools
import itertools
import sys

import graph_oracle
import numpy as np
import pytest
from child import in_child
from guards import GuardedPolicy

import lowp
from lowp._cpu import kernels, memory
from lowp._graph import build, functions
from lowp._graph.model import Model
from lowp._graph.primitives import BOOL, CASTS, DTYPES, FLOAT32, INT32, NARROW, NUMBERS, PRIMITIVES
from lowp._graph.sizes import Trace, bind, traced
from lowp._graph.tensor import Coding, apply, constant, placeholder, select

_EDGES = [
    0.0,
    -0.0,
    0.5,
    -0.5,
    1.5,
    2.5,
    -1,
    127.5,
    256,
    2**23 - 0.5,
    2**31,
    -(2**31),
    2**63,
    1e-40,
    np.inf,
    -np.inf,
    np.nan,
]


def draw(rng, shape, dtype, edges=False):
    dtype = np.dtype(dtype)
    if dtype == BOOL:
        return np.asarray(rng.random(shape) < 0.5)
    if dtype == FLOAT32:
        values, special = rng.normal(0, 3, shape), _EDGES
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values, special = rng.integers(low, high, shape, endpoint=True), [low, high, 0, 1, 2, max(low, -1)]
    return np.where(rng.random(shape) < 0.5 * edges, rng.choice(special, shape), values).astype(dtype)


def bits(array):
    return np.where(np.isnan(array), np.float32(np.nan), array).view(np.int32) if array.dtype == FLOAT32 else array


def check(model, *arrays):
    bindings = bind((x.shape for x in model.inputs), (x.shape for x in arrays))
    expected = graph_oracle.run(model.outputs, dict(zip(model.inputs, arrays, strict=True)), bindings)
    for tensor, found, wanted in zip(model.outputs, model.run(*arrays), expected, strict=True):
        assert found.flags.c_contiguous
        np.testing.assert_array_equal(bits(found), bits(wanted), err_msg=repr(tensor), strict=True)


def every_primitive(dtype):
    a, b, c = inputs = [placeholder(name, [1003], dtype) for name in "abc"]
    outputs = [a.cast(other) for other in DTYPES] + [select(apply("equal", a, b), b, c)]
    if dtype in PRIMITIVES["bit_cast"].dtypes:
        outputs.append(apply("maximum", a, apply("not_equal", a, a).cast(dtype)).bit_cast(INT32))
    if dtype == INT32:
        outputs += [x.saturate(narrow) for x in (a, a >> 23, a >> 15) for narrow in NARROW]
    unary = {"negative", "absolute", "sqrt", "round", "floor", "leading_zeros"}
    for name, primitive in PRIMITIVES.items():
        if dtype in primitive.dtypes and name not in (*CASTS, "select"):
            outputs.append(apply(name, *inputs[: 1 if name in unary else 3 if name == "fma" else 2]))
    return Model(inputs, outputs)


def distinct_vectors(kernel):
    """Row kernels use no dot product, so most kernels that share a width share their code too."""
    if kernel.removesuffix("_model") in ("amx", "avx_vnni"):
        pytest.skip("its vectors are another kernel's")


@pytest.mark.parametrize("dtype", [FLOAT32, INT32], ids=str)
def test_primitives_of_each_kernel(kernel, dtype):
    distinct_vectors(kernel)
    rng = np.random.default_rng(0)
    check(every_primitive(dtype), *(draw(rng, 1003, dtype, edges=True) for _ in range(3)))


@pytest.mark.parametrize("dtype", sorted(set(DTYPES) - {FLOAT32, INT32}, key=str), ids=str)
def test_primitives_of_other_dtypes(dtype):
    rng = np.random.default_rng(0)
    check(every_primitive(dtype), *(draw(rng, 1003, dtype, edges=True) for _ in range(3)))


def test_fma_rounds_once_and_every_byte_is_looked_up(kernel):
    rng = np.random.default_rng(1)
    a, b, c = floats = [placeholder(name, [256], FLOAT32) for name in "abc"]
    codes = placeholder("codes", [256], np.uint8)
    table = constant(rng.permutation(256), np.uint8)
    halves = [build.slice_axis(codes, 0, start, stop) for start, stop in ((0, 83), (83, None))]
    model = Model([*floats, codes], [apply("fma", a, b, c), *(build.gather(table, half) for half in halves)])
    # Each product is a tie, which an addend too small for float64 must break.
    odd = np.float32(4097 + 2 * rng.integers(0, 500, (2, 256)))
    check(model, *odd, np.float32(rng.choice([-1e-20, 1e-20], 256)), np.arange(256, dtype=np.uint8))


def encoder(rng):
    """A transformer's layer, with dynamic quantization."""
    trace = Trace()
    batch, length = trace.symbol("batch", 1), trace.symbol("length", 5)
    ids = placeholder("ids", [batch, length], np.uint8)
    x = build.gather(constant(draw(rng, (256, 72), FLOAT32)), ids)

    def dense(x):
        codes, scale, zero_point = functions.dynamic_quantize(x)
        weights, stage = constant(draw(rng, (72, 72), np.int8)), lowp.Dequantize(0.002)
        return build.product(codes, weights, a_zero_point=zero_point, factor=scale, output=stage)

    heads = build.transpose(build.reshape(dense(x), (batch, length, 3, 24)), (0, 2, 1, 3))
    weights = functions.softmax(build.matmul(heads, build.transpose(heads, (0, 1, 3, 2))) * 0.01)
    mixed = build.reshape(build.transpose(build.matmul(weights, heads), (0, 2, 1, 3)), x.shape)
    y = functions.layer_norm(functions.gelu(dense(mixed)) + x, *draw(rng, (2, 72), FLOAT32), 1e-5)
    return Model([ids], [y, functions.mean(y, [1])], trace)


def network(rng):
    """A residual block, from NCHW floats."""
    x = placeholder("x", [2, 3, 19, 21], FLOAT32)
    codes = build.transpose(functions.round_to_codes(x / 0.05, 3, np.int8), (0, 2, 3, 1))
    stage, coding = lowp.FloatScale(0.001, dtype=np.int8), Coding(0.1, 0)
    padded = build.pad(codes, [(0, 0), (1, 1), (0, 2), (0, 0)], 3)
    first = build.convolution(padded, constant(draw(rng, (20, 3, 3, 3), np.int8)), x_zero_point=3, output=stage)
    second = build.convolution(first, constant(draw(rng, (20, 3, 3, 1), np.int8)), groups=20, padding=1, output=stage)
    a, b = (functions.dequantize(build.transpose(y.coded(coding), (0, 3, 1, 2))) for y in (first, second))
    total = functions.round_to_codes((a + b) / coding.scale, 0, np.int8).coded(coding)
    pooled = build.pool("sum", build.transpose(total, (0, 2, 3, 1)).cast(INT32), (2, 2), stride=2)
    return Model([x], [pooled, functions.mean(functions.dequantize(total), [2, 3]), total])


def check_models(place=lambda array: array):
    rng = np.random.default_rng(2)
    model = encoder(rng)
    for shape in (1, 5), (2, 83), (1, 1), (0, 4), (2, 0):
        check(model, place(draw(rng, shape, np.uint8)))
    check(network(rng), place(draw(rng, (2, 3, 19, 21), FLOAT32)))


def test_models_on_each_kernel(kernel, machine):
    distinct_vectors(kernel)
    machine(3)
    check_models()


def random_step(rng, x, others):
    """A new tensor, made from `x` and perhaps from one of `others`."""
    axis, choice = rng.integers(x.ndim), rng.integers(12)
    if choice == 0:
        return build.transpose(x, rng.permutation(x.ndim))
    if choice == 1:
        return build.slice_axis(x, axis, *[(1, None), (None, None, -1), (None, None, 2)][rng.integers(3)])
    if choice == 2:
        merged = [*x.shape[:axis], x.shape[axis] * (*x.shape, 1)[axis + 1], *x.shape[axis + 2 :]]
        return build.reshape(x, [*merged[:axis], *[1] * rng.integers(2), *merged[axis:]])
    if choice == 3:
        return (
            build.concatenate([x + x, x], axis) if rng.integers(2) else build.pad(x, rng.integers(0, 2, (x.ndim, 2)), 7)
        )
    if choice == 4:
        return x.cast(NUMBERS[rng.integers(len(NUMBERS))])
    if choice == 5:
        return build.gather(constant(draw(rng, 256, x.dtype)), x.cast(np.uint8))
    if choice in (6, 7, 8):
        axes = [each for each in range(x.ndim) if each == axis or rng.random() < (0, 0.4, 1)[choice - 6]]
        result = build.reduce(("sum", "max", "min")[rng.integers(3)], x, axes)
        return result if rng.random() < 0.2 else x - result
    sizes = [traced(size) for size in x.shape]
    for other in others[::-1] if choice > 9 else ():
        pairs = zip(map(traced, other.shape[::-1]), sizes[::-1], strict=False)
        if other is not x and all(own in (1, size) for own, size in pairs):
            return x + other.cast(x.dtype)
    return x * draw(rng, sizes[-1] if rng.integers(2) else (), x.dtype)


def check_random_graph(seed, place=lambda array: array):
    rng, trace = np.random.default_rng(seed), Trace()
    shape = [int(size) for size in rng.permutation([rng.choice([16, 37, 70, 150]), *rng.choice([1, 2, 3, 5, 19], 2)])]
    dtype = [FLOAT32, *NUMBERS][rng.integers(7)]
    x = placeholder("x", [trace.symbol(f"n{i}", n) if rng.integers(2) else n for i, n in enumerate(shape)], dtype)
    tensors = [x]
    for _ in range(8):
        tensors.append(random_step(rng, tensors[-1 if rng.random() < 0.8 else rng.integers(len(tensors))], tensors))
    model = Model([x], [tensors[-1], tensors[rng.integers(len(tensors))]], trace)
    check(model, place(draw(rng, shape, dtype)))
    for axis, size in itertools.product(range(3), (0, 1, 67)):
        array = draw(rng, [size if each == axis else shape[each] for each in range(3)], dtype, edges=size == 1)
        if model.accepts(array):
            check(model, place(array))


@pytest.mark.parametrize("seed", range(4))
def test_random_graphs(kernel, machine, seed):
    machine(1 + seed)
    check_random_graph(100 * [row.name for row in kernels.TABLE].index(kernel.removesuffix("_model")) + seed)


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.float32, np.int64])
def test_transposes(dtype, machine):
    machine(2)
    rng, trace = np.random.default_rng(3), Trace()
    x = placeholder("x", [trace.symbol(name, 2) for name in "abc"], dtype)
    model = Model([x], [build.transpose(x, (0, 2, 1))], trace)
    for rows, columns in itertools.product((1, 2, 3, 4, 5, 16, 35), (1, 15, 33, 1030)):
        check(model, draw(rng, (2, rows, columns), dtype))


def test_threads_share_long_rows_and_columns(machine):
    machine(3)
    x = placeholder("x", [7, 30011], FLOAT32)
    outputs = [x * 3, functions.softmax(x, 0), functions.softmax(x, 1), *functions.dynamic_quantize(x)]
    check(Model([x], outputs), draw(np.random.default_rng(4), x.shape, FLOAT32))


def test_convolution_with_dynamic_quantization():
    rng, x = np.random.default_rng(5), placeholder("x", [1, 6, 7, 5], FLOAT32)
    codes, scale, zero_point = functions.dynamic_quantize(x)
    stage = lowp.Dequantize(rng.random(4), float_bias=rng.random(4), clamp=(-50, 70))
    w = constant(draw(rng, (4, 3, 3, 5), np.int8))
    y = build.convolution(codes, w, padding=1, x_zero_point=zero_point, factor=scale, output=stage)
    check(Model([x], [y]), draw(rng, x.shape, FLOAT32))


def _beside_a_guard(policy, array):
    copy = policy.allocate(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("end", ["first", "last"])
@in_child
def test_nothing_outside_a_buffer_is_touched(end):
    memory.policy = GuardedPolicy(end)
    place = functools.partial(_beside_a_guard, memory.policy)
    check_models(place)
    for seed in range(8):
        check_random_graph(seed, place)
