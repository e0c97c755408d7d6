"""Scripts written for LiteRT give the same with lowp's `Interpreter`."""

from functools import partial

import numpy as np
import pytest
from tflite_models import cases, stateful_cases
from tflite_models.building import Model
from tflite_models.test_session import classifier
from tflite_models.test_state import counter, with_custom_operator

import lowp


def allocated(Interpreter, model, **options):
    interpreter = Interpreter(model_content=bytes(model), **options)
    interpreter.allocate_tensors()
    return interpreter


def invoke(interpreter, *values):
    for details, value in zip(interpreter.get_input_details(), values, strict=True):
        interpreter.set_tensor(details["index"], value)
    interpreter.invoke()
    return [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]


def raised(call, *arguments, **keywords):
    with pytest.raises((ValueError, RuntimeError, TypeError)) as caught:
        call(*arguments, **keywords)
    return caught.type


def classify(Interpreter):
    m = classifier()
    interpreter = allocated(Interpreter, m, num_threads=2)
    yield interpreter.get_input_details(), interpreter.get_output_details()
    yield invoke(interpreter, m.feeds["images"])
    interpreter.tensor(0)()[0, :3] = 1
    interpreter.invoke()
    yield interpreter.tensor(m.results[-1].index)().copy()


def read_every_tensor(Interpreter):
    m = classifier()
    interpreter = allocated(Interpreter, m, experimental_preserve_all_tensors=True)
    invoke(interpreter, m.feeds["images"])
    for details in interpreter.get_tensor_details()[: len(m.tensors)]:
        yield details, interpreter.get_tensor(details["index"])
    yield [(each["op_name"], each["inputs"], each["outputs"]) for each in interpreter._get_ops_details()]


def resize(Interpreter):
    m = classifier()
    interpreter = allocated(Interpreter, m)
    for shape, strict in [((3, 6, 6, 3), True), ((2, 12, 6, 3), False), ((1, 6, 6, 3), False)]:
        interpreter.resize_tensor_input(0, shape, strict=strict)
        yield raised(interpreter.invoke)
        interpreter.allocate_tensors()
        yield interpreter.get_input_details(), interpreter.get_output_details()
        yield invoke(interpreter, m.floats(shape))
    yield raised(interpreter.resize_tensor_input, 0, (1, 5, 6, 3), strict=True)


def stream(Interpreter):
    m = cases.build("integer_lstm-int8-plain")
    interpreter, state = allocated(Interpreter, m), m.results[2].index
    for between in (interpreter.allocate_tensors, interpreter.reset_all_variables, lambda: None):
        yield invoke(interpreter, *m.feeds.values()), interpreter.get_tensor(state)
        between()
    interpreter.set_tensor(state, m.codes_of("int16", (stateful_cases.BATCH, stateful_cases.CELLS)))
    yield invoke(interpreter, *m.feeds.values())


def call_signatures(Interpreter):
    interpreter = Interpreter(model_content=bytes(counter()))
    yield interpreter.get_signature_list(), interpreter.num_subgraphs()
    add, scale = map(interpreter.get_signature_runner, ["add", "scale"])
    yield add.get_input_details(), list(scale.get_output_details())
    yield [add(step=np.int32([1, 2])), scale(factor=np.int32([3])), add(step=np.int32([5, 5]))]
    yield scale(factor=np.int32([2, -1]))
    interpreter.reset_all_variables()
    yield add(step=np.int32([0, 0]))
    yield [raised(interpreter.get_signature_runner, key) for key in (None, "absent")]
    yield raised(add), raised(add, other=np.int32([1, 2]))


def make_mistakes(Interpreter):
    m = classifier()
    yield raised(Interpreter), raised(Interpreter, "a.tflite", bytes(m)), raised(Interpreter, "absent.tflite")
    yield [raised(Interpreter, model_content=bytes(m), **wrong) for wrong in ({"num_threads": 0}, {"threads": 2})]
    interpreter, images = Interpreter(model_content=bytes(m)), m.feeds["images"]
    yield raised(interpreter.invoke), raised(interpreter.set_tensor, 0, images), raised(interpreter.get_tensor, 0)
    interpreter.allocate_tensors()
    yield [raised(interpreter.set_tensor, 0, wrong) for wrong in (images[0], images.astype(float), images.tolist())]
    yield raised(interpreter.get_tensor, 999), raised(interpreter.set_tensor, 999, images)
    yield raised(invoke, allocated(Interpreter, cases.build("embedding-int8")), np.int32([0, 9, 0]))


def plain(value):
    if isinstance(value, np.ndarray):
        return value.dtype, value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return list(map(plain, value)) if isinstance(value, list | tuple) else value


@pytest.mark.parametrize("script", [classify, read_every_tensor, resize, stream, call_signatures, make_mistakes])
def test_a_script_gives_what_it_gives_on_litert(script):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    reference = partial(litert.Interpreter, experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF)
    for ours, theirs in zip(script(lowp.tflite.Interpreter), script(reference), strict=True):
        assert plain(ours) == plain(theirs)


def test_it_agrees_with_a_session_and_gives_inner_tensors_unasked(tmp_path):
    m, path = classifier(), tmp_path / "a model.tflite"
    path.write_bytes(bytes(m))
    interpreter = lowp.tflite.Interpreter(path, experimental_op_resolver_type=lowp.tflite.OpResolverType.BUILTIN_REF)
    interpreter.allocate_tensors()
    scores, logits = lowp.tflite.Session(path).run(["scores", "logits"], m.feeds)
    np.testing.assert_array_equal(invoke(interpreter, m.feeds["images"])[0], scores, strict=True)
    np.testing.assert_array_equal(interpreter.get_tensor(m.results[-2].index), logits, strict=True)


def test_an_inner_tensor_of_a_stateful_model_must_be_kept():
    m = cases.build("streaming-int8")
    interpreter = allocated(lowp.tflite.Interpreter, m)
    invoke(interpreter, *m.feeds.values())
    with pytest.raises(ValueError, match="experimental_preserve_all_tensors=True"):
        interpreter.get_tensor(m.results[1].index)


def test_a_custom_operator_spoils_only_what_follows_it():
    m = with_custom_operator()
    interpreter = allocated(lowp.tflite.Interpreter, m)
    interpreter.set_tensor(0, np.int32([1, 2]))
    interpreter.invoke()
    assert interpreter.get_tensor(m.results[0].index).tolist() == [-1, -2]
    with pytest.raises(ValueError, match="custom operator 'Mine'"):
        interpreter.get_tensor(m.results[-1].index)


def test_what_lowp_cannot_run_is_refused_when_tensors_are_allocated():
    m = Model()
    m.add("SIN", [m.input(np.float32([1]))])
    interpreter = lowp.tflite.Interpreter(model_content=bytes(m))
    assert interpreter.get_input_details()[0]["dtype"] is np.float32
    with pytest.raises(RuntimeError, match="does not support: SIN"):
        interpreter.allocate_tensors()
