"""Sessions over many sizes, in other processes, and from the kernel cache."""

import copy
import gc
import os
import pickle
import sys
import tracemalloc
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np
import onnx
import pytest
from child import run_python
from onnx_models.building import assert_same, codes, parsed, runtime

import lowp
from lowp._cpu import journal
from lowp._cpu.llvm import cache
from lowp._graph.model import Model
from lowp.onnx import Session
from lowp.onnx._program import OnnxProgram
from lowp.onnx._translate import values

pytestmark = pytest.mark.filterwarnings("ignore:nothing in this model runs on lowp")
RNG = np.random.default_rng(0)


def counted(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: calls.append(name) or function(*given, **named))
    return calls


@pytest.fixture
def plans(monkeypatch):
    return counted(monkeypatch, Model, "plan")


@pytest.fixture
def translations(monkeypatch):
    return counted(monkeypatch, OnnxProgram, "translate")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache."""
    monkeypatch.setenv("LOWP_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def whole(*shape):
    return RNG.integers(-4, 5, shape).astype(np.float32)


def decoder_step(n):
    return {"x": whole(1, 2 + n % 3, 4), "past": whole(1, n, 4), "mask": whole(1, 1, n + 2 + n % 3)}


def image(n):
    return {"x": codes(RNG, (1 + n % 2, 3, 9 + n, 21 - n), np.uint8)}


def durations(n):
    return {"x": whole(n, 1), "lengths": RNG.integers(1, 9, n)}


# Each is a graph, its constants, its feeds for a number, and how many segments it has.
CHANGING = {
    "a cache that grows": (
        """g (float[1, new, 4] x, float[1, old, 4] past, float[1, 1, all] mask) => (float[] y, float[] present) {
            present = Concat<axis = 1>(past, x)
            keys = Transpose<perm = [0, 2, 1]>(present)
            scores = MatMul(x, keys)
            masked = Add(scores, mask)
            y = Slice(masked, last, end, two)
        }""",
        {"last": [-2], "end": [2**63 - 1], "two": [2]},
        decoder_step,
        1,
    ),
    "windows": (
        """g (uint8[n, 3, h, w] x) => (float[] y) {
            sums = ConvInteger<auto_pad = "SAME_LOWER", strides = [2, 2]>(x, filters)
            floats = Cast<to = 1>(sums)
            pooled = MaxPool<kernel_shape = [2, 3], strides = [2, 2], ceil_mode = 1>(floats)
            larger = Resize(pooled, "", scales)
            y = Pad<mode = "reflect">(larger, border)
        }""",
        {
            "filters": codes(RNG, (5, 3, 4, 3), np.uint8),
            "scales": np.float32([1, 1, 2, 1.5]),
            "border": [0, 0, 1, 2] * 2,
        },
        image,
        1,
    ),
    "a length from data": (
        """g (float[n, 1] x, int64[n] lengths) => (float[] y) {
            total = ReduceSum<keepdims = 0>(lengths)
            frames = Range(zero, total, one)
            floats = Cast<to = 1>(frames)
            spread = Mul(x, floats)
            row = Unsqueeze(total, first)
            shape = Concat<axis = 0>(row, rest)
            y = Reshape(spread, shape)
        }""",
        {"zero": 0, "one": 1, "first": [0], "rest": [-1]},
        durations,
        2,
    ),
    "sizes from a NumPy node": (
        """g (float[n, 1] x, int64[n] lengths) => (float[] y) {
            shape = Shape(x)
            places = NonZero(lengths)
            chosen = Gather(x, places)
            y = Expand(chosen, shape)
        }""",
        {},
        durations,
        2,
    ),
}


@pytest.mark.parametrize("name", CHANGING)
def test_one_translation_and_one_plan_serve_every_size(name, no_stored_plans, translations, plans):
    text, constants, feeds_for, segments = CHANGING[name]
    proto = parsed(text.replace("float[] ", "float "), **constants)
    for output in proto.graph.output:
        output.type.tensor_type.ClearField("shape")
    session, peer = Session(proto), runtime(proto)
    for feeds in map(feeds_for, [5, *range(2, 12)]):
        for found, expected in zip(session.run(None, feeds), peer.run(None, feeds), strict=True):
            assert_same(found, expected)
    assert len(translations) == len(plans) == segments


def layers(size=1100):
    """Its file is over a mebibyte, with one weight that two layers share and a node that runs in NumPy."""
    text = f"""g (uint8[n, {size}] a, int64[n] ids) => (int32[n, {size}] y) {{
        first = MatMulInteger(a, w)
        signs = Sign(first)
        bytes = Cast<to = 2>(signs)
        second = MatMulInteger(bytes, w)
        rows = Gather(table, ids)
        y = Add(second, rows)
    }}"""
    rng = np.random.default_rng(size)
    return parsed(text, w=codes(rng, (size, size), np.int8), table=codes(rng, (9, size), np.int16).astype(np.int32))


def feeds_and_result(proto, n=3):
    w, table = (onnx.numpy_helper.to_array(tensor).astype(np.int64) for tensor in proto.graph.initializer)
    feeds = {"a": codes(RNG, (n, len(w)), np.uint8), "ids": RNG.integers(0, 9, n)}
    return feeds, np.int32(np.sign(feeds["a"] @ w).astype(np.uint8) @ w + table[feeds["ids"]])


def check(session, proto, n=3):
    feeds, expected = feeds_and_result(proto, n)
    assert_same(session.run(None, feeds)[0], expected)


@pytest.fixture
def saved(tmp_path):
    onnx.save(proto := layers(), tmp_path / "a model.onnx")
    return tmp_path / "a model.onnx", proto


def test_tied_layers_output_lists_and_sessions_share_one_packing(packings):
    proto = layers(40)
    session, (feeds, _) = Session(proto), feeds_and_result(proto)
    check(session, proto)
    session.run(["second", "first"], feeds)
    check(Session(proto, threads=2), proto)
    assert len(packings) == 1


def test_a_later_session_translates_nothing_and_packs_nothing_even_for_other_names(saved, folder, monkeypatch):
    path, proto = saved
    check(Session(path), proto)
    program = f"""
import numpy as np, lowp.onnx
from lowp._cpu import models
from lowp._cpu.llvm import jit
from lowp.onnx._program import OnnxProgram
translate, OnnxProgram.translate, models.pack = OnnxProgram.translate, None, None
session, feeds = lowp.onnx.Session({str(path)!r}), {{"a": np.ones((7, 1100), np.uint8), "ids": np.arange(7)}}
print(session.run(None, feeds)[0].sum())
OnnxProgram.translate = translate
session.run(["first"], feeds)
"""
    feeds = {"a": np.ones((7, 1100), np.uint8), "ids": np.arange(7)}
    assert int(run_python(program)) == Session(proto).run(None, feeds)[0].sum()


def test_the_cache_follows_a_files_content_and_a_session_does_not(saved, folder):
    path, proto = saved
    old, times, changed = Session(path), os.stat(path), copy.deepcopy(proto)
    check(old, proto)
    weights = changed.graph.initializer[0]
    weights.raw_data = weights.raw_data[:-1] + bytes([weights.raw_data[-1] ^ 0x55])
    onnx.save(changed, path)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    check(Session(path), changed)
    assert_same(old.run(["w"], {})[0], onnx.numpy_helper.to_array(proto.graph.initializer[0]))


DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[:-4096],
    "a bit of the record": lambda data: data[:60] + bytes([data[60] ^ 4]) + data[61:],
    "a bit of its size": lambda data: data[:39] + b"\x7f" + data[40:],
    "a page of the arrays": lambda data: data[:-8192] + b"\x01" * 4096 + data[-4096:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_files_are_made_again(saved, folder, translations, damage):
    path, proto = saved
    check(Session(path), proto)
    for file in folder.glob("*.plan"):
        data = DAMAGE[damage](file.read_bytes())
        file.unlink()
        file.write_bytes(data)
        file.chmod(0o600)
    for _ in range(2):
        check(Session(path), proto)
        assert len(translations) == 2 * 2  # of each segment


@pytest.mark.skipif(sys.platform == "win32", reason="needs setrlimit")
def test_a_full_disk_leaves_nothing_half_written(saved, folder):
    program = f"""
import resource, numpy as np, lowp.onnx
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
session = lowp.onnx.Session({str(saved[0])!r})
print(session.run(["first"], {{"a": np.ones((1, 1100), np.uint8)}})[0].sum())
"""
    assert int(run_python(program)) == onnx.numpy_helper.to_array(saved[1].graph.initializer[0]).sum()
    assert not list(folder.glob("*.draft"))


def test_the_folder_keeps_to_its_limit_and_to_its_own_files(folder, monkeypatch, translations):
    monkeypatch.setenv("LOWP_CACHE_MB", "3")
    folder.mkdir()
    (folder / "notes.plan").write_text("mine")
    for size in range(700, 708):
        check(Session(proto := layers(size)), proto)
        assert sum(file.stat().st_size for file in folder.iterdir()) <= 3 << 20
    del translations[:]
    check(Session(proto), proto)
    assert not translations
    assert (folder / "notes.plan").exists()
    monkeypatch.setenv("LOWP_CACHE_MB", "3 GB")
    with pytest.raises(ValueError, match=r"LOWP_CACHE_MB.*'3 GB'"):
        cache.limit_bytes()


def test_a_record_keeps_its_arrays_strides_and_identity(folder):
    weights, other = np.arange(60, dtype=np.int16).reshape(3, 4, 5), np.arange(12.0).reshape(3, 4)
    views = [weights[1:, ::-2], other[::-1, 1:3].T, np.broadcast_to(other[0], (2, 4)), other[:0], np.array(7)]
    writer = journal.Journal(["test"], [weights])
    writer.append([*views, views[1]])
    writer.append(other[1:2, 1:3])
    (*found, again), later = journal.Journal(["test"], [twin := weights.copy()]).read()
    for array, expected in zip([*found, later], [*views, other[1:2, 1:3]], strict=True):
        assert_same(array, expected)
        assert array.strides == expected.strides or not array.size
    assert again is found[1]
    assert np.shares_memory(found[0], twin)


def test_a_session_works_in_a_process_pool_without_its_file(saved):
    path, proto = saved
    session, cases = Session(path, threads=1), [feeds_and_result(proto, n) for n in (1, 4)]
    path.unlink()
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        for feeds, expected in cases:
            assert_same(pool.submit(session.run, None, feeds).result()[0], expected)


def test_threads_override_the_setting_and_survive_a_pickle(machine, no_stored_plans, monkeypatch):
    machine(4)
    counts, plan = [], Model.plan
    monkeypatch.setattr(Model, "plan", lambda *given, **named: counts.append(given[3].threads) or plan(*given, **named))
    proto = layers(40)
    for session in Session(proto), pickle.loads(pickle.dumps(Session(proto, threads=3))), Session(proto, threads=64):
        check(session, proto)
    lowp.set_num_threads(1)
    check(session, proto)
    assert counts == [4, 4, 3, 3, 4, 4]
    with pytest.raises(ValueError, match=r"threads.*0"):
        Session(proto, threads=0)


def test_a_dropped_session_frees_its_weights_with_no_collection(no_stored_plans):
    proto = layers(40)
    gc.disable()
    try:
        check(session := Session(proto), proto)
        session.explain(feeds_and_result(proto)[0])
        weights = [*lowp._store._arrays.values(), *session._contents.initializers.values()]
        alive = list(map(weakref.ref, weights))
        del session, weights
        assert [reference() for reference in alive] == [None] * 3
    finally:
        gc.enable()


def test_a_bad_index_names_its_value_and_its_node_with_no_second_run(monkeypatch):
    check(session := Session(proto := layers(40)), proto)
    monkeypatch.setattr(lowp._graph.reference, "evaluate", None)
    feeds = feeds_and_result(proto)[0] | {"ids": np.array([0, -(2**40), 1])}
    with pytest.raises(IndexError, match=f"from 0 to 8, but is {-(2**40)}") as caught:
        session.run(None, feeds)
    assert caught.value.__notes__ == ["in node 'rows' (Gather)"]


@pytest.mark.parametrize(
    "nodes",
    [
        "c = Range(zero, many, one)",
        "a0 = Expand(one, size) " + " ".join(f"a{i + 1} = Add(a{i}, one)" for i in range(60)) + " c = Neg(a60)",
    ],
    ids=["one large", "many"],
)
def test_constants_past_the_limits_wait_for_a_run(nodes):
    sizes = {"zero": 0, "one": 1, "many": 2**23, "size": [2**20]}
    proto = parsed(f"g (int64 x) => (int64 y) {{ {nodes} top = ReduceMax<keepdims = 0>(c) y = Add(x, top) }}", **sizes)
    tracemalloc.start()
    try:
        session = Session(proto)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (2**20 if "Range" in nodes else 150 * 2**20)
    assert session.run(None, {"x": np.array(1)})[0] == (2**23 if "Range" in nodes else -60)


def test_a_large_product_of_constants_is_computed_once():
    a, b, x = whole(300, 32), whole(32, 300), whole(2, 300)
    session = Session(
        parsed("g (float[n, 300] x) => (float[n, 300] y) { w = MatMul(a, b) y = MatMul(x, w) }", a=a, b=b)
    )
    assert_same(session.run(None, {"x": x})[0], x @ (a @ b))
    assert len(session.explain({"x": x})) == 1


def test_one_plan_serves_all_negative_numbers(no_stored_plans, translations):
    proto = parsed(
        """g (float[n] x, int64[1] start, int64[m] ids) => (float[a] y, float[b] z) {
            y = Slice(x, start, end)
            count = Shape(ids)
            behind = Sub(zero, count)
            places = NonZero(ids)
            stop = Shape<start = 1>(places)
            z = Slice(x, behind, stop)
        }""",
        end=[2**63 - 1],
        zero=[0],
    )
    session, x = Session(proto), whole(20)
    for n in range(11, 19):
        y, z = session.run(None, {"x": x, "start": np.array([-n]), "ids": np.ones(n, np.int64)})
        assert (y.tolist(), z.tolist()) == (x[-n:].tolist(), x[-n:n].tolist())
    assert len(translations) == 2  # one for each segment
    for start in -1, 0, 3, -2, -21, -(2**63), -5:
        (y,) = session.run(["y"], {"x": x, "start": np.array([start])})
        assert_same(y, x[start:])


SQUARES = " ".join(f"s{i + 1} = Mul(s{i}, s{i})" for i in range(40))
# Each has nodes, a constant, and the same on NumPy's int64 arrays.
WRAPPING = {
    "int32": (
        "narrow = Cast<to = 6>(s0) product = Mul(narrow, c) y = Cast<to = 7>(product)",
        np.int32([10**9]),
        lambda n, c: np.int64(np.int32(n) * c),
    ),
    "a cast": (
        "both = Concat<axis = 0>(s0, c) narrow = Cast<to = 6>(both) wide = Cast<to = 7>(narrow) y = Sub(wide, s0)",
        [2**63 - 1],
        lambda n, c: np.int64([0, -1 - n[0]]),
    ),
    "a product": ("y = Mul(s0, c)", [2**55 + 1], lambda n, c: n * c),
    "a difference": ("y = Sub(c, s0)", [2**63 - 1], lambda n, c: c - n),
    "squares": (f"{SQUARES} y = Add(s40, c)", [0], lambda n, c: n ** (2**40)),
}


@pytest.mark.parametrize("name", WRAPPING)
def test_arithmetic_on_sizes_wraps_as_on_tensors(name):
    nodes, c, expected = WRAPPING[name]
    session = Session(parsed(f"g (float[n] x) => (int64[m] y) {{ s0 = Shape(x) {nodes} }}", c=c))
    for n in 1, 3, 1001, 2:
        assert_same(session.run(None, {"x": whole(n)})[0], expected(np.int64([n]), c))


def test_a_branch_sees_the_same_constants_in_a_stored_plan(folder, translations):
    proto = parsed(
        """g (float[n, 64] x, bool go) => (float[n, 64] y) {
            w = Transpose(stored)
            copy = Neg(w)
            y = If(go) <
                then_branch = a () => (float[n, 64] product) { product = MatMul(x, copy) },
                else_branch = b () => (float[n, 64] same) { same = Identity(x) }
            >
        }""",
        stored=RNG.normal(size=(64, 64)).astype(np.float32),
    )
    feeds = {"x": whole(2, 64), "go": np.array(True)}
    first, second = (Session(proto, bits=4).run(None, feeds)[0] for _ in range(2))
    assert len(translations) == 3  # the graph once, and the branch twice
    assert_same(second, first)


def test_weights_can_be_listed_while_other_threads_pack():
    kept = [lowp._store.shared(partial(np.zeros, 1), "listed", n) for n in range(2000)]
    interval, others = sys.getswitchinterval(), []
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(1) as pool:
            packing = pool.submit(others.extend, (lowp._store.shared(partial(np.zeros, 1), n) for n in range(20000)))
            while not packing.done():
                assert len(lowp._store.entries(kept)) == len(kept)
    finally:
        sys.setswitchinterval(interval)


DOUBLINGS = " ".join(f"s{i + 1} = Concat<axis = 0>(s{i}, s{i})" for i in range(12))


@pytest.mark.parametrize(
    "nodes", ["y = Add(s0, zeros)", "y = Expand(s0, many)", "y = Gather(s0, zeros)", f"{DOUBLINGS} y = Identity(s12)"]
)
def test_a_long_tensor_of_sizes_is_not_built_element_by_element(nodes, no_stored_plans, monkeypatch):
    elements = counted(monkeypatch, values, "size_as_tensor")
    text = f"g (float[n] x) => (int64[m] y) {{ s0 = Shape(x) {nodes} }}"
    session = Session(parsed(text, zeros=np.zeros(4096, np.int64), many=[4096]))
    assert_same(session.run(None, {"x": whole(3)})[0], np.full(4096, 3, np.int64))
    assert len(elements) <= 2 * values.MOST_NUMBERS


@pytest.mark.parametrize(
    "nodes",
    [
        "c = ConstantOfShape<value = double[1] {1}>(square)",
        "c = Tile(one, square)",
        "column = Expand(one, tall) row = Transpose(column) c = Mul(column, row)",
        """c = If(yes) <
            then_branch = a () => (double[n, n] tiled) { tiled = Tile(one, square) },
            else_branch = b () => (double[n, n] same) { same = Identity(one) }
        >""",
    ],
    ids=["filled", "tiled", "broadcast", "in a branch"],
)
def test_numpy_nodes_and_bodies_past_the_limits_wait_for_a_run(nodes):
    constants = {"one": np.ones((1, 1)), "square": [2100, 2100], "tall": [2100, 1], "yes": np.array(True)}
    proto = parsed(
        f"g (double x) => (double y) {{ {nodes} n = ReduceSum<keepdims = 0>(c) y = Add(x, n) }}", **constants
    )
    Session(parsed("g (double x) => (double y) { y = Sinh(x) }"))  # which imports NumPy's operators
    tracemalloc.start()
    try:
        session = Session(proto)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**24
    assert session.run(None, {"x": np.array(1.0)})[0] == 1 + 2100**2
