"""State, signatures, loops and custom operators, as a session shows them."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tflite_models import cases, float_cases, stateful_cases
from tflite_models.building import Model, table
from tflite_models.stateful_cases import handle, initialize

import lowp


def update(graph, kind, x, name="total"):
    """`variable = kind(variable, x)`, which it also gives."""
    variable = handle(graph, name)
    y = graph.add(kind, [graph.add("READ_VARIABLE", [variable], graph.tensor("int32", shape=(2,))), x])
    graph.add("ASSIGN_VARIABLE", [variable, y], [])
    return y


def counter():
    """Two signatures, which share a total that starts at [10, 20]."""
    m = Model()
    other = m.graph()
    initialize(m, [m, other], total=(np.int32([10, 20]),))
    for key, graph, kind, name, size in [("add", m, "ADD", "step", 2), ("scale", other, "MUL", "factor", 1)]:
        x = graph.input(np.ones(size, np.int32), Name=f"{key}_{name}:0")
        graph.outputs = [update(graph, kind, x)]
        m.sign(key, graph, {name: x}, {"total": graph.outputs[0]})
    return m


def with_custom_operator():
    m = Model()
    before = m.add("NEG", [m.input(np.int32([1, 2]))], m.tensor("int32", Name="before"))
    made = m.add("CUSTOM", [before], m.tensor("float32", shape=(2,)), custom="Mine")
    m.add("SIN", [made], m.tensor("float32", shape=(2,), Name="after"))
    return m


STEP = {"step": np.int32([1, 2])}


def test_each_run_advances_the_state_until_it_is_reset():
    session, other = (lowp.tflite.Session(bytes(counter()), signature="add") for _ in range(2))
    for _ in range(2):
        (first,) = session.run(None, STEP)
        assert first.tolist() == [11, 22]
        first[:] = 0
        session.run(["step"], STEP)
        session.explain(STEP)
        assert session.run(None, STEP)[0].tolist() == [13, 26]
        session.reset()
    assert other.run(None, STEP)[0].tolist() == [11, 22]


@pytest.mark.parametrize("name", ["integer_lstm-int8-plain", "integer_svdf-int8", "streaming-int8"])
def test_a_reset_repeats_the_stream(name):
    m = cases.build(name)
    session = lowp.tflite.Session(bytes(m))
    first, second = (session.run(None, m.feeds)[0].tolist() for _ in range(2))
    session.reset()
    assert session.run(None, m.feeds)[0].tolist() == first != second


def test_threads_take_turns_and_lose_no_step():
    session = lowp.tflite.Session(bytes(counter()), signature="add")
    with ThreadPoolExecutor(4) as pool:
        totals = pool.map(lambda _: session.run(None, STEP)[0][0], range(400))
    assert sorted(totals) == list(range(11, 411))


def test_a_run_that_raises_leaves_the_state():
    m = Model()
    x = m.input(np.int32([0, 0]))
    m.add("GATHER", [[5, 6, 7], update(m, "ADD", x)], options=table("GatherOptions"))
    session = lowp.tflite.Session(bytes(m))
    with pytest.raises(IndexError):
        session.run(None, {x.name: np.int32([1, 9])})
    assert session.run(None, {x.name: np.int32([1, 2])})[0].tolist() == [6, 7]


def test_a_variable_must_keep_its_shape():
    m = Model()
    m.outputs = [update(m, "ADD", m.input(np.zeros((3, 2), np.int32)))]
    with pytest.raises(ValueError, match=r"int32 \(2,\) cannot become int32 \(3, 2\)"):
        lowp.tflite.Session(bytes(m))


def test_a_signature_chooses_a_graph_and_its_names():
    content = bytes(counter())
    assert [port.name for port in lowp.tflite.Session(content).get_inputs()] == ["add_step:0"]
    session = lowp.tflite.Session(content, signature="scale")
    assert [port.name for port in (*session.get_inputs(), *session.get_outputs())] == ["factor", "total"]
    assert session.run(["total"], {"factor": np.int32([3])})[0].tolist() == [30, 60]
    with pytest.raises(ValueError, match=r"\['add', 'scale'\], not 'serve'"):
        lowp.tflite.Session(content, signature="serve")


def test_a_custom_operator_hides_only_what_depends_on_it():
    m = with_custom_operator()
    session = lowp.tflite.Session(bytes(m))
    assert [(port.name, port.shape) for port in session.get_outputs()] == [("after", [2])]
    assert session.run(["before"], m.feeds)[0].tolist() == [-1, -2]
    for names in (None, ["before", "after"]):
        with pytest.raises(ValueError, match=r"'after' depends on the custom operator 'Mine'.*\['before'\]"):
            session.run(names, m.feeds)


def test_a_variable_carries_a_custom_operators_result_into_the_next_run():
    m = Model()
    x, variable = m.input(np.int32([1, 2])), handle(m, "tainted")
    earlier = m.add("READ_VARIABLE", [variable], m.tensor("int32", shape=(2,)))
    m.add("ASSIGN_VARIABLE", [variable, m.add("CUSTOM", [x], custom="Mine")], [])
    clean = update(m, "ADD", x)
    session = lowp.tflite.Session(bytes(m))
    assert [session.run([clean.name], m.feeds)[0].tolist() for _ in range(2)] == [[1, 2], [2, 4]]
    with pytest.raises(ValueError, match="custom operator 'Mine'"):
        session.run([earlier.name], m.feeds)


def test_a_loop_that_never_ends_or_that_depends_on_data_is_refused(monkeypatch):
    monkeypatch.setattr("lowp.tflite._translate.MAX_INNER_OPERATORS", 100)
    m = Model()
    stateful_cases.loop(m, "int32")
    m.graphs[2].outputs[0] = m.graphs[2].inputs[0]  # the count stays at 0
    with pytest.raises(ValueError, match="WHILE that runs over 100 operators"):
        lowp.tflite.Session(bytes(m))
    m.operators[0].fields["Inputs"][0] = m.input(np.array(0, np.int32)).index
    with pytest.raises(ValueError, match="WHILE whose count of turns depends on the inputs"):
        lowp.tflite.Session(bytes(m))


@pytest.mark.parametrize("is_regular", [False, True])
def test_detections_that_are_not_found_are_zeros(is_regular):
    """The first two boxes are the same, and the last one's score is under the threshold."""
    m = Model()
    anchors = np.float32([[1, 1, 2, 2], [1, 1, 2, 2], [5, 5, 2, 4], [9, 9, 2, 2]])
    scores = m.input(np.float32([[[0, 0.5], [0, 0.75], [0.25, 0], [0.0625, 0]]]))
    inputs = [m.input(np.zeros((1, 4, 4), np.float32)), scores, anchors]
    float_cases.detect(m, inputs, num_classes=2, max_detections=3, use_regular_nms=is_regular)
    boxes, *others = (y.tolist() for y in lowp.tflite.Session(bytes(m)).run(None, m.feeds))
    assert boxes == [[[0, 0, 2, 2], [4, 3, 6, 7], [0, 0, 0, 0]]]
    assert others == [[[1, 0, 0]], [[0.75, 0.25, 0]], [2]]


def test_a_pickled_session_goes_on_from_its_state_and_apart_from_the_first():
    session = lowp.tflite.Session(bytes(counter()), signature="add", threads=1)
    for _ in range(3):
        session.run(None, STEP)
    twin = pickle.loads(pickle.dumps(session))
    assert [each.run(None, STEP)[0].tolist() for each in (twin, twin, session)] == [[14, 28], [15, 30], [14, 28]]
    twin.reset()
    assert twin.run(None, STEP)[0].tolist() == [11, 22]


def test_signatures_that_differ_only_in_their_tensors_have_their_own_plans():
    m = Model()
    x = m.input(np.int32([1, -2]))
    m.outputs = [m.add(kind, [x, x], m.tensor("int32", shape=(2,))) for kind in ("ADD", "MUL")]
    for key, y in zip(["twice", "square"], m.outputs, strict=True):
        m.sign(key, m, {"x": x}, {"y": y})
    for key, expected in [("twice", [2, -4]), ("square", [1, 4])]:
        assert lowp.tflite.Session(bytes(m), signature=key).run(None, {"x": np.int32([1, -2])})[0].tolist() == expected
