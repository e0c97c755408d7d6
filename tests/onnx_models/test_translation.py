"""What a model becomes in lowp's graph, and when it is translated again."""

import gc
import subprocess
import sys
import tracemalloc
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx_models.building import assert_same, codes, parsed, runtime, scales

from lowp._graph import ops
from lowp._graph.model import Model
from lowp._graph.runner import MAX_SEGMENTS
from lowp.onnx import Session

pytestmark = pytest.mark.filterwarnings("ignore:nothing in this model runs on lowp")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def kinds(tensors):
    return Counter(type(x.op) for x in tensors)


def in_numpy(session, feeds):
    return [step.operators[0].kind for step in session.explain(feeds) if step.kernel == "NumPy"]


def assert_as_written(session, proto, feeds, error=0):
    for found, expected in zip(session.run(None, feeds), runtime(proto, fuse=False).run(None, feeds), strict=True):
        np.testing.assert_allclose(found, expected, error, error, strict=True)


def encoder(rng, positions):
    """Shapes as PyTorch exports them, around one layer of attention."""
    text = """g (int64[batch, tokens] ids, int64[batch, tokens] mask) => (float[batch, tokens, 8] y) {
        shape = Shape(ids)
        batch = Gather(shape, zero)
        tokens = Gather(shape, one)
        batches = Unsqueeze(batch, zeros)
        lengths = Slice(shape, ones, twos)
        POSITIONS
        table = DequantizeLinear<axis = 0>(words, word_scales, word_zeros)
        rows = Gather(table, ids)
        offsets = Gather(position_table, places)
        x = Add(rows, offsets)
        split = Concat<axis = 0>(batches, lengths, twos, any)
        heads = Reshape(x, split)
        q = Transpose<perm = [0, 2, 1, 3]>(heads)
        k = Transpose<perm = [0, 2, 3, 1]>(heads)
        products = MatMul(q, k)
        scores = Div(products, root)
        asked = Concat<axis = 0>(batches, any, lengths, lengths)
        rank = Shape(asked)
        units = ConstantOfShape<value = int64[1] {1}>(rank)
        is_any = Equal(asked, any)
        wide = Where(is_any, units, asked)
        mask4 = Unsqueeze(mask, middle)
        spread = Expand(mask4, wide)
        visible = Cast<to = 9>(spread)
        masked = Where(visible, scores, far)
        weights = Softmax(masked)
        mixed = MatMul(weights, q)
        joined = Transpose<perm = [0, 2, 1, 3]>(mixed)
        count = Mul(batches, lengths)
        flat_shape = Concat<axis = 0>(count, any)
        flat = Reshape(joined, flat_shape)
        x_shape = Shape(x)
        y = Reshape(flat, x_shape)
    }""".replace("POSITIONS", positions)
    integers = {"zero": 0, "one": 1, "zeros": [0], "ones": [1], "twos": [2], "any": [-1], "middle": [1, 2]}
    words = {"words": codes(rng, (50, 8), np.int8), "word_scales": scales(rng, 50), "word_zeros": np.zeros(50, "i1")}
    floats = {"position_table": normal(rng, 64, 8), "root": np.float32(3), "far": np.float32(-1e4)}
    return parsed(text, all_places=np.arange(64), **integers, **words, **floats)


@pytest.mark.parametrize(
    ("positions", "numpy_nodes"),
    [
        ("places = Range(zero, tokens, one)", []),
        ("places = Slice(all_places, zeros, lengths)", []),
        ("counts = CumSum(mask, one) back = Neg(mask) places = GatherElements<axis = 1>(counts, back)", []),
        ("places = CumSum<reverse = 1>(mask, one)", []),
    ],
)
def test_a_new_length_or_batch_size_is_not_translated_again(rng, graphs, positions, numpy_nodes):
    proto = encoder(rng, positions)
    session, counts = Session(proto), []
    for shape in [(1, 5), (1, 7), (3, 7), (2, 2), (4, 1), (1, 60)]:
        feeds = {"ids": rng.integers(-50, 50, shape), "mask": np.sort(rng.integers(0, 2, shape))[:, ::-1]}
        assert_as_written(session, proto, feeds, 1e-4)
        counts.append(len(graphs))
    assert counts == [1 + len(numpy_nodes)] * 6
    assert in_numpy(session, feeds) == numpy_nodes
    floats = [x.value for graph in graphs for x in graph if x.value is not None and x.dtype == np.float32]
    assert (50, 8) not in [value.shape for value in floats]


def test_an_index_out_of_range_names_its_node(rng):
    session = Session(encoder(rng, "places = Range(zero, tokens, one)"))
    with pytest.raises(IndexError, match=r"(?s)0 to 49.*rows"):
        session.run(None, {"ids": np.array([[50]]), "mask": np.array([[1]])})


@pytest.mark.parametrize("index", [3, -4])
def test_an_element_is_never_gathered_from_another_row(index):
    proto = parsed("g (float[2, 3] x, int64[2, 1] at) => (float[2, 1] y) { y = GatherElements<axis = 1>(x, at) }")
    with pytest.raises(IndexError):
        Session(proto).run(None, {"x": np.ones((2, 3), np.float32), "at": np.array([[max(index, 0)], [min(index, 0)]])})


def dynamic_layer(rng):
    text = """g (float[rows, 16] x) => (float[rows, 6] y) {
        codes, scale, zero_point = DynamicQuantizeLinear(x)
        unit = Mul(scale, w_scale)
        sums = MatMulInteger(codes, w, zero_point, w_zero_point)
        floats = Cast<to = 1>(sums)
        scaled = Mul(floats, unit)
        y = Add(bias, scaled)
    }"""
    weights = {"w": codes(rng, (16, 6), np.uint8), "w_zero_point": codes(rng, 6, np.uint8)}
    return parsed(text, **weights, w_scale=scales(rng, 6), bias=normal(rng, 6))


def test_a_dynamic_layer_is_one_product_with_the_same_bits(rng, graphs):
    proto = dynamic_layer(rng)
    session = Session(proto)
    for rows in (3, 1, 0):
        assert_as_written(session, proto, {"x": normal(rng, rows, 16)})
    (tensors,) = graphs
    assert isinstance(tensors[-1].op, ops.Product)


def test_a_dynamic_convolution_is_one_operator_with_the_same_bits(rng, graphs):
    text = """g (float[2, 3, 5, 4] x) => (float[2, 4, 5, 4] y) {
        codes, scale, zero_point = DynamicQuantizeLinear(x)
        unit = Mul(scale, w_scale)
        sums = ConvInteger<pads = [1, 1, 1, 1]>(codes, w, zero_point)
        floats = Cast<to = 1>(sums)
        scaled = Mul(floats, unit)
        biased = Add(scaled, bias)
        y = Relu(biased)
    }"""
    proto = parsed(text, w=codes(rng, (4, 3, 3, 3), np.uint8), w_scale=scales(rng), bias=normal(rng, 4, 1, 1))
    assert_as_written(Session(proto), proto, {"x": normal(rng, 2, 3, 5, 4)})
    assert [type(x.op) for x in graphs[0][-2:]] == [ops.Convolution, ops.Transpose]


def test_a_term_along_another_axis_is_not_taken_for_one_per_channel(rng):
    text = """g (uint8[1, 3, 4, 4] x) => (float[1, 4, 4, 4] y, float[1, 4, 4, 4] z) {
        sums = ConvInteger(x, w)
        floats = Cast<to = 1>(sums)
        y = Mul(floats, along_width)
        more = ConvInteger(x, w)
        more_floats = Cast<to = 1>(more)
        scaled = Mul(more_floats, scale)
        z = Add(scaled, along_width)
    }"""
    proto = parsed(text, w=codes(rng, (4, 3, 1, 1), np.uint8), scale=scales(rng), along_width=scales(rng, 4))
    assert_as_written(Session(proto), proto, {"x": codes(rng, (1, 3, 4, 4), np.uint8)})


@pytest.mark.parametrize(
    ("stored", "axis", "move"),
    [((6, 16), 0, "Transpose(stored)"), ((4, 4, 6), 2, "Reshape(stored, shape)"), ((1, 16, 6), 2, "Squeeze(stored)")],
)
def test_weights_are_found_behind_data_movement(rng, graphs, stored, axis, move):
    text = f"""g (uint8[2, 16] x) => (float[2, 6] y) {{
        real = DequantizeLinear(x, scale, zero_point)
        stored = DequantizeLinear<axis = {axis}>(w, w_scale)
        weights = {move}
        y = MatMul(real, weights)
    }}"""
    weights = {"w": codes(rng, stored, np.int8), "w_scale": np.float32(2.0 ** -np.arange(6)), "shape": [16, 6]}
    proto = parsed(text, scale=np.float32(0.5), zero_point=np.uint8(9), **weights)
    session = Session(proto)
    assert_as_written(session, proto, {"x": codes(rng, (2, 16), np.uint8)})
    assert session.lowp_nodes == ["y"]
    assert (kinds(graphs[0])[ops.Product], kinds(graphs[0])[ops.MatMul]) == (1, 0)


def between_convolutions(rng, middle, channels=4):
    text = f"""g (uint8[batch, 4, 6, 6] x) => (uint8[batch, 4, height, width] y) {{
        first = QLinearConv(x, s, z, w, ws, wz, s, z)
        real = DequantizeLinear(first, s, z)
        {middle}
        codes = QuantizeLinear(middle, s, z)
        input = DequantizeLinear(codes, s, z)
        weights = DequantizeLinear(v, ws, wz)
        sums = Conv<pads = [1, 0, 0, 1]>(input, weights)
        y = QuantizeLinear(sums, s, z)
    }}"""
    weights = {"w": codes(rng, (4, 4, 1, 1), np.uint8), "v": codes(rng, (4, channels, 2, 2), np.uint8)}
    encodings = {"s": np.float32(0.25), "z": np.uint8(100), "ws": np.float32(2**-8), "wz": np.uint8(128)}
    others = {"border": [0, 0, 1, 2, 0, 0, 0, 1], "twice": np.float32([1, 1, 2, 2]), "two": np.float32(2)}
    return parsed(text, **weights, **encodings, **others, gains=np.float32([1, 2, 0.5, -1]).reshape(4, 1, 1))


@pytest.mark.parametrize(
    ("middle", "channels", "work"),
    [
        ("middle = Pad(real, border)", 4, set()),
        ("middle = Pad(real, border, two)", 4, {ops.Pad, ops.Map}),
        ('middle = Pad<mode = "edge">(real, border)', 4, {ops.Gather}),
        ("middle = MaxPool<kernel_shape = [2, 2]>(real)", 4, {ops.Pool}),
        ("middle = Concat<axis = 1>(real, real)", 8, {ops.Concatenate}),
        ('middle = Resize(real, "", twice)', 4, {ops.Gather}),
        ("middle, rest = Split<axis = 1>(real)", 2, {ops.Slice}),
        ("middle = Add(real, real)", 4, {ops.Map}),
        ("middle = Mul(real, gains)", 4, {ops.Map}),
        ("top = ReduceMax<axes = [1]>(real) middle = Sub(real, top)", 4, {ops.Map, ops.Reduce}),
        ("top = ReduceMax<axes = [2, 3]>(real) middle = Sub(real, top)", 4, {ops.Map, ops.Reduce}),
    ],
)
def test_images_stay_channels_last_and_as_codes_between_convolutions(rng, graphs, middle, channels, work):
    proto = between_convolutions(rng, middle, channels)
    assert_as_written(Session(proto), proto, {"x": codes(rng, (2, 4, 6, 6), np.uint8)})
    found = kinds(graphs[0])
    assert (found.pop(ops.Transpose), found.pop(ops.Convolution)) == (2, 2)
    assert set(found) - {ops.Input, ops.ConstantArray} == work


def test_layers_on_both_sides_of_a_numpy_node_stay_on_lowp(rng, graphs):
    proto = between_convolutions(rng, "signs = Sign(real) middle = Add(signs, real)")
    session = Session(proto)
    for batch in (1, 3):
        feeds = {"x": codes(rng, (batch, 4, 6, 6), np.uint8)}
        assert_as_written(session, proto, feeds)
    assert [kinds(graph)[ops.Convolution] for graph in graphs] == [1, 1]
    assert in_numpy(session, feeds) == ["Sign"]


WRITTEN_OUT = {
    "Gelu": "a = Div(x, root) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)",
    "Gelu, halved first": "a = Div(x, root) b = Erf(a) c = Add(one, b) d = Mul(x, half) y = Mul(d, c)",
    "LayerNormalization": """m = ReduceMean<axes = [-1]>(x) a = Sub(x, m) b = Pow(a, two) v = ReduceMean<axes = [-1]>(b)
        c = Add(v, half) r = Sqrt(c) d = Div(a, r) e = Mul(d, gain) y = Add(e, gain)""",
}


@pytest.mark.parametrize(
    ("name", "change", "is_recognized"),
    [
        *((name, ("", ""), True) for name in WRITTEN_OUT),
        ("Gelu", ("root", "two"), False),
        ("Gelu", ("Mul(x, c)", "Mul(a, c)"), False),
        ("LayerNormalization", ("[-1]>(b)", "[0]>(b)"), False),
    ],
)
def test_written_out_functions_are_recognized(rng, name, change, is_recognized):
    numbers = {"root": 2**0.5, "one": 1, "two": 2, "half": 0.5, "gain": normal(rng, 8)}
    text = f"g (float[3, 8] x) => (float[3, 8] y, float[3, 8] a) {{ {WRITTEN_OUT[name].replace(*change)} }}"
    proto, feeds = parsed(text, **{key: np.float32(value) for key, value in numbers.items()}), {"x": normal(rng, 3, 8)}
    session = Session(proto)
    assert_as_written(session, proto, feeds, 1e-5)
    found = {source.kind for step in session.explain(feeds) for source in step.operators}
    assert (name.split(",")[0] in found) == is_recognized


def test_shapes_that_depend_on_data(rng):
    text = """g (float[n] x) => (float[m, k] y) {
        positive = Greater(x, zero)
        places = NonZero(positive)
        chosen = Gather(x, places)
        flags = Cast<to = 7>(positive)
        count = ReduceSum(flags)
        shape = Concat<axis = 0>(count, count)
        y = Expand(chosen, shape)
    }"""
    proto = parsed(text, zero=np.float32(0))
    session = Session(proto)
    for size in (6, 6, 9, 1, 6):
        assert_as_written(session, proto, {"x": normal(rng, size)})


def test_translations_for_fed_parameters_are_bounded(rng):
    proto = parsed(
        "g (float[40] x, int64[1] step) => (float[n] y) { y = Slice(x, zero, end, zero, step) }", zero=[0], end=[40]
    )
    session, step = Session(proto), np.array([0])

    def models():
        gc.collect()
        return sum(type(item) is Model for item in gc.get_objects())

    before = models()
    for step[0] in range(1, 3 * MAX_SEGMENTS):
        assert_as_written(session, proto, {"x": normal(rng, 40), "step": step})
    assert 0 < models() - before <= MAX_SEGMENTS


def test_loading_holds_each_weight_once(rng, tmp_path):
    w = codes(rng, (2048, 1024), np.int8)
    text = """g (float[1, 1024] x) => (float[1, 2048] y) {
        stored = DequantizeLinear(w, scale)
        weights = Transpose(stored)
        y = MatMul(x, weights)
    }"""
    onnx.save(parsed(text, w=w, scale=np.float32(1)), tmp_path / "model.onnx")
    tracemalloc.start()
    session = Session(tmp_path / "model.onnx")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.2 * w.nbytes
    assert_same(session.run(["w"], {})[0], w)


def test_a_native_model_never_imports_the_evaluator(rng, tmp_path):
    onnx.save(dynamic_layer(rng), tmp_path / "model.onnx")
    code = """import sys, numpy, lowp.onnx
lowp.onnx.Session(sys.argv[1]).run(None, {"x": numpy.ones((1, 16), "f")})
sys.exit("onnx.reference" in sys.modules)"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "model.onnx"], check=True)


@pytest.mark.parametrize(
    "body",
    [
        """y, z = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [1],
            body = b (float[3] total, float[3] column) => (float[3] next, float[3] shown) {
                next = Add(total, column)
                shown = Mul(next, start)
            }>(start, x)""",
        """y, z = Loop<body = b (int64 turn, bool go, float[3] total) => (bool again, float[3] next, float[3] shown) {
                column = Gather<axis = 1>(x, turn)
                next = Add(total, column)
                shown = Identity(total)
                again = Less(turn, two)
            }>("", always, start)""",
        """y, z = Loop<body = b (int64 turn, bool go, float[3] total) => (bool again, float[3] next, float[3] shown) {
                next = Neg(total)
                shown = Identity(total)
                again = Identity(go)
            }>(none, always, start)""",
        """parts = SplitToSequence(x)
            sums = SequenceMap<body = b (float[1, 4] row) => (float[1, 4] twice) { twice = Add(row, row) }>(parts)
            z = ConcatFromSequence<axis = 0>(sums)
            y = Neg(start)""",
    ],
    ids=["Scan", "Loop until", "Loop of no turns", "SequenceMap"],
)
def test_subgraphs_agree_with_onnxruntime(rng, body):
    text = f"g (float[3, 4] x, float[3] start) => (float[3] y, float[m, n] z) {{ {body} }}"
    proto = parsed(text, start=normal(rng, 3), two=2, none=0, always=True)
    session = Session(proto)
    for override in ({}, {"start": normal(rng, 3)}, {}):
        assert_as_written(session, proto, {"x": normal(rng, 3, 4), **override})


def test_inputs_outputs_and_keywords_are_onnxruntimes(rng):
    proto, feeds = dynamic_layer(rng), {"x": normal(rng, 2, 16)}
    ours, theirs = Session(proto), runtime(proto)
    for method in ("get_inputs", "get_outputs"):
        found, expected = ([(x.name, x.shape, x.type) for x in getattr(each, method)()] for each in (ours, theirs))
        assert found == expected
    assert_same(ours.run(output_names=["y"], input_feed=feeds)[0], ours.run(None, feeds)[0])


def test_a_constant_too_large_to_fold_can_reach_a_numpy_node():
    text = """g (int8[1] x) => (int8[1, 1] y) {
        large = ConstantOfShape<value = int8[1] {-2}>(shape)
        signs = Sign(large)
        corner = Slice(signs, starts, ends)
        y = Add(corner, x)
    }"""
    proto = parsed(text, shape=np.int64([4097, 4096]), starts=np.int64([0, 0]), ends=np.int64([1, 1]))
    assert Session(proto).run(None, {"x": np.int8([5])})[0].tolist() == [[4]]


def test_a_dropout_that_names_its_mask_is_native(rng):
    proto = parsed("g (float[2, 3] x) => (float[2, 3] y, bool[2, 3] mask) { y, mask = Dropout(x) }", 12)
    session, feeds = Session(proto), {"x": normal(rng, 2, 3)}
    assert_as_written(session, proto, feeds)
    assert in_numpy(session, feeds) == []
