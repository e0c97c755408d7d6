"""Seeded models with state or loops. Each is run several times in a row."""

import numpy as np
from tflite_models import float_cases
from tflite_models.building import table
from tflite_models.cases import VALID, case, window

RELU, TANH = 1, 4
FORMS = ["plain", "coupled", "peephole", "projection", "norm", "coupled+peephole+projection+norm"]
LAYOUTS = ["step", "time_major", "batch_major"]
BATCH, STEPS, FEATURES, CELLS = 2, 5, 11, 24


def lstm_inputs(form, matrix, vector, states):
    """All but the first. `vector(role, size)` gives a peephole's weights, a bias or a norm's weights."""
    width = 16 if "projection" in form else CELLS
    has_gate = ["coupled" not in form, True, True, True]
    inputs = [matrix((CELLS, depth)) if has else None for depth in (FEATURES, width) for has in has_gate]
    inputs += [vector("peephole", CELLS) if has and "peephole" in form else None for has in has_gate[:3]]
    inputs += [vector("bias", CELLS) if has else None for has in has_gate]
    inputs += [matrix((width, CELLS)), vector("bias", width)] if "projection" in form else [None, None]
    inputs += states((BATCH, width), (BATCH, CELLS))
    return inputs + [vector("norm", CELLS) if has and "norm" in form else None for has in has_gate]


def add_lstm(m, layout, new_input, others, form, options=(), **fields):
    m.runs = 4
    clips = {"CellClip": 0.9, "ProjClip": 0.5} if "+" in form else {}
    options = {"FusedActivationFunction": TANH, **clips, **dict(options)}
    if layout == "step":
        kind, shape, options = "LSTM", (BATCH, FEATURES), table("LSTMOptions", **options)
    else:
        is_time_major = layout == "time_major"
        kind, shape = "UNIDIRECTIONAL_SEQUENCE_LSTM", (*[STEPS, BATCH][:: 1 if is_time_major else -1], FEATURES)
        options = table("UnidirectionalSequenceLSTMOptions", TimeMajor=is_time_major, **options)
    m.add(kind, [new_input(shape), *others], m.like(others[17]), options, **fields)
    m.results += others[17:19]


@case(["int8"], form=FORMS)
def integer_lstm(m, dtype, form):
    def matrix(shape):
        return m.constant(np.maximum(m.codes_of(dtype, shape), -127), m.random.uniform(0.002, 0.006))

    def vector(role, size):
        if role == "bias":
            return m.constant(m.random.randint(-5000, 5000, size).astype(np.int32), 1e-4)
        return m.constant(m.codes_of("int16", size), m.random.uniform(2e-5, 4e-5))

    for layout, cell_bits in zip(LAYOUTS, m.random.permutation([9, 11, 12, 13, 15]), strict=False):
        output, hidden = m.coding(dtype, 1), m.coding(dtype, 1)

        def states(output_shape, cell_shape, output=output, cell_scale=2.0**-cell_bits):
            cells = m.tensor("int16", cell_scale, shape=cell_shape, IsVariable=True)
            return [m.tensor(dtype, *output, output_shape, IsVariable=True), cells]

        inner = [m.tensor("int16", m.random.uniform(1e-4, 4e-4), shape=(0,)) for _ in range(4)]
        inner.append(m.tensor(dtype, *(hidden if "projection" in form else output), shape=(0,)))
        others, indices = lstm_inputs(form, matrix, vector, states), np.int32([x.index for x in inner])
        add_lstm(m, layout, lambda shape: m.random_input(dtype, shape), others, form, Intermediates=indices)


@case(["float32"], exact=False, stored=["floats", "per_tensor"], form=[FORMS[0], FORMS[-1]])
def float_lstm(m, dtype, stored, form):
    def matrix(shape):
        return float_cases.weights(m, shape, 0, stored)

    def vector(role, size):
        return matrix((size,)) if role == "peephole" else m.constant(m.floats(size))

    def states(*shapes):
        return [m.tensor(dtype, shape=shape, IsVariable=True) for shape in shapes]

    for layout in LAYOUTS:
        others, options = lstm_inputs(form, matrix, vector, states), {"AsymmetricQuantizeInputs": layout != "step"}
        add_lstm(m, layout, lambda shape: m.input(m.floats(shape, 2)), others, form, options)


@case(["int8"])
def integer_svdf(m, dtype):
    m.runs = 12
    for rank, length, reach in [(1, 8, 4), (3, 5, 4), (2, 1, 4), (1, 2, 1e-9)]:
        x = m.random_input(dtype, (3, 20))
        features = m.constant(m.codes_of(dtype, (240, 20)), m.random.uniform(0.001, 0.002))
        over_time = m.constant(m.codes_of("int16", (240, length)) >> 5, m.random.uniform(3e-4, 6e-4))
        bias = m.constant(m.random.randint(-(10**7), 10**7, 240 // rank).astype(np.int32), 1e-7) if rank < 3 else None
        state = m.tensor("int16", m.coding("int16", reach)[0], shape=(3, 240 * length), IsVariable=True)
        options = table("SVDFOptions", Rank=rank, FusedActivationFunction=RELU)
        m.add("SVDF", [x, features, over_time, bias, state], m.result(dtype), options)
        m.results.append(state)


@case(["float32"], exact=False, stored=["floats", "per_tensor"])
def float_svdf(m, dtype, stored):
    m.runs = 7
    for rank in (1, 2):
        matrices = [float_cases.weights(m, shape, 0, stored) for shape in [(12, 20), (12, 5)]]
        state = m.tensor(dtype, shape=(3, 60), IsVariable=True)
        options = table("SVDFOptions", Rank=rank, FusedActivationFunction=rank - 1, AsymmetricQuantizeInputs=rank > 1)
        m.add("SVDF", [m.input(m.floats((3, 20))), *matrices, m.floats(12 // rank), state], options=options)


def handle(graph, name):
    return graph.add("VAR_HANDLE", [], graph.tensor("resource"), table("VarHandleOptions", SharedName=name))


def initialize(m, callers=None, **first_values):
    """Each value is the arguments of `constant`."""
    start = m.graph()
    for name, value in first_values.items():
        start.add("ASSIGN_VARIABLE", [handle(start, name), start.constant(*value)], [])
    for graph in callers or [m]:
        graph.add("CALL_ONCE", [], [], table("CallOnceOptions", InitSubgraphIndex=start.number))


@case(["int8"])
def streaming(m, dtype):
    """A convolution over the last five frames, with weights that a variable holds."""
    m.runs = 6
    x = m.random_input(dtype, (1, 2, 1, 8))
    filters = m.codes_of(dtype, (4, 5, 1, 8)), 0.002
    initialize(m, frames=(m.codes_of(dtype, (1, 3, 1, 8)), x.scale, x.zero_point), filters=filters)
    frames = handle(m, "frames")
    earlier = m.add("READ_VARIABLE", [frames], m.tensor(dtype, x.scale, x.zero_point, (1, 3, 1, 8)))
    joined = m.add("CONCATENATION", [earlier, x], options=table("ConcatenationOptions", Axis=1))
    m.add("ASSIGN_VARIABLE", [frames, m.add("SLICE", [joined, [0, 2, 0, 0], [-1] * 4])], [])
    m.add("READ_VARIABLE", [frames], m.tensor(dtype, x.scale, x.zero_point, (1, 3, 1, 8)))
    w = m.add("READ_VARIABLE", [handle(m, "filters")], m.tensor(dtype, filters[1], shape=filters[0].shape))
    bias = m.constant(np.int32([900, -900, 0, 5]), x.scale * filters[1])
    m.add("CONV_2D", [joined, w, bias], m.result(dtype), window("Conv2DOptions", VALID, (1, 1), (1, 1)))


@case(["int32"])
def loop(m, dtype, turns=5):
    """Sums the rows of its input, each weighted by its number."""
    test, body = m.graph(), m.graph()
    values = [np.array(0, dtype), np.zeros(3, dtype), m.random.randint(-9, 9, (5, 3)).astype(dtype)]
    count, _, _ = map(test.input, values)
    test.add("LESS", [count, turns], test.tensor("bool"))
    count, total, rows = map(body.input, values)
    row = body.add("GATHER", [rows, count], options=table("GatherOptions"))
    total = body.add("ADD", [total, body.add("MUL", [row, count])])
    body.outputs = [body.add("ADD", [count, 1]), total, rows]
    options = table("WhileOptions", CondSubgraphIndex=test.number, BodySubgraphIndex=body.number)
    m.add("WHILE", [*values[:2], m.input(values[2])], [m.tensor(dtype) for _ in values], options)
