"""Scripts for onnxruntime, run under each library."""

import pickle
import queue

import numpy as np
import onnxruntime
import pytest
from onnx import helper
from onnx_models.building import assert_same, parsed

import lowp
import lowp.onnx

pytestmark = pytest.mark.filterwarnings("ignore:nothing in this model runs on lowp")

W, X = np.arange(6, dtype=np.float32).reshape(3, 2), np.float32([[1, 2, 3], [0, -1, 5]])
CPU = "CPUExecutionProvider"


def model():
    proto = parsed(
        """net (float[batch, 3] x, float[2] b) => (float[batch, 2] y, int64[2] shape) {
            sums = MatMul(x, w)
            y = Add(sums, b)
            shape = Shape(x)
        }""",
        w=W,
        b=np.zeros(2, np.float32),
    )
    proto.producer_name, proto.doc_string, proto.graph.doc_string = "maker", "about the model", "about the graph"
    helper.set_model_props(proto, {"labels": "cat,dog"})
    return proto


MODEL = model().SerializeToString()


@pytest.fixture(params=[lowp.onnx, onnxruntime], ids=["lowp", "onnxruntime"])
def ort(request):
    return request.param


def test_a_script_that_sets_every_usual_option(ort, tmp_path):
    (path := tmp_path / "a model.onnx").write_bytes(MODEL)
    options, run_options = ort.SessionOptions(), ort.RunOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.execution_mode, options.execution_order = ort.ExecutionMode.ORT_SEQUENTIAL, ort.ExecutionOrder.DEFAULT
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_cpu_mem_arena, options.log_severity_level = False, 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_free_dimension_override_by_name("batch", 2)
    run_options.add_run_config_entry("key", "value")
    session = ort.InferenceSession(path, sess_options=options, providers=[(CPU, {})], disabled_optimizers=[])
    session.disable_fallback()
    session.set_providers([CPU])
    assert_same(session.run(["y"], {"x": X}, run_options)[0], X @ W)
    assert_same(session.run(output_names=[], input_feed={"x": X.tolist()})[0], X @ W)
    assert (session.get_providers(), session.get_provider_options()) == ([CPU], {CPU: {}})
    assert CPU in ort.get_available_providers()
    assert session.get_session_options().get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert (run_options.get_run_config_entry("key"), session.end_profiling()) == ("value", "")
    with pytest.raises(AttributeError):
        options.intra_op_threads = 1
    run_options.terminate = True
    with pytest.raises(Exception, match="terminate"):
        session.run(None, {"x": X}, run_options)


def description(session):
    lists = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    fields = [name for name in dir(onnxruntime.ModelMetadata) if not name.startswith("_")]
    meta = {name: getattr(session.get_modelmeta(), name) for name in fields}
    return [[(port.name, port.shape, port.type) for port in ports] for ports in lists], meta


@pytest.mark.parametrize("source", [MODEL, model()], ids=["bytes", "message"])
def test_it_describes_a_model_as_onnxruntime_does(source):
    assert description(lowp.onnx.InferenceSession(source)) == description(onnxruntime.InferenceSession(MODEL))


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_options_have_onnxruntimes_defaults(name):
    ours, theirs = getattr(lowp.onnx, name)(), getattr(onnxruntime, name)()
    for field in (field for field in ours.__slots__ if not field.startswith("_")):
        assert getattr(ours, field) == getattr(getattr(theirs, field), "value", getattr(theirs, field))


def test_values_and_bindings(ort):
    session, x = ort.InferenceSession(MODEL), X.copy()
    value = ort.OrtValue.ortvalue_from_numpy(x)
    (y,) = session.run_with_ort_values(["y"], {"x": value})
    assert (y.shape(), y.data_type(), y.device_name(), y.is_tensor()) == ([2, 2], "tensor(float)", "cpu", True)
    assert_same(y.numpy(), session.run(["y"], {"x": value})[0])

    binding, room = session.io_binding(), np.zeros((2, 2), np.float32)
    binding.bind_input("x", "cpu", 0, np.float32, value.shape(), value.data_ptr())
    binding.bind_output("shape")
    binding.bind_output("y", "cpu", 0, np.float32, room.shape, room.ctypes.data)
    value.update_inplace(-X)
    session.run_with_iobinding(binding)
    assert_same(room, -X @ W)
    assert [result.tolist() for result in binding.copy_outputs_to_cpu()] == [[2, 3], room.tolist()]

    binding.clear_binding_inputs()
    binding.clear_binding_outputs()
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", y := ort.OrtValue.ortvalue_from_shape_and_type([2, 2], np.float32))
    session.run_with_iobinding(binding)
    assert_same(y.numpy(), -X @ W)
    assert_same(binding.get_outputs()[0].numpy(), -X @ W)


def test_an_output_that_does_not_fit_its_binding_writes_nothing():
    session, rooms = lowp.onnx.InferenceSession(MODEL), {"shape": np.zeros(2, np.int64), "y": np.zeros((1, 2), "f")}
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    for name, room in rooms.items():
        binding.bind_ortvalue_output(name, lowp.onnx.OrtValue.ortvalue_from_numpy(room))
    with pytest.raises(ValueError, match=r"'y' is float32 \(2, 2\), so it does not fit in float32 \(1, 2\)"):
        session.run_with_iobinding(binding)
    assert not rooms["shape"].any()
    with pytest.raises(ValueError, match="device_type must be 'cpu'"):
        binding.bind_output("y", "cuda")


def test_run_async_calls_back_with_results_or_an_error():
    session, calls = lowp.onnx.InferenceSession(MODEL), queue.Queue()
    session.run_async(["y"], {"x": X}, lambda *given: calls.put(given), "mine")
    (y,), *others = calls.get(timeout=60)
    assert (y.tolist(), others) == ((X @ W).tolist(), ["mine", ""])
    session.run_async(None, {}, lambda *given: calls.put(given), None)
    assert "feeds lacks ['x']" in calls.get(timeout=60)[2]


def test_onnxruntimes_own_objects_are_taken_and_a_pickle_keeps_threads_and_bits():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = pickle.loads(pickle.dumps(lowp.onnx.InferenceSession(MODEL, options, bits=8)))
    (y,) = session.run(["y"], {"x": onnxruntime.OrtValue.ortvalue_from_numpy(X)}, onnxruntime.RunOptions())
    assert_same(y, lowp.Dense(W)(X))
    assert session.get_session_options().intra_op_num_threads == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"providers": ["CUDAExecutionProvider", CPU]}, "CUDAExecutionProvider.*runs on the CPU"),
        ({"sess_options": lowp.onnx.SessionOptions(enable_profiling=True)}, "enable_profiling writes no file"),
        ({"sess_options": lowp.onnx.SessionOptions(optimized_model_filepath="x")}, "filepath writes no file"),
    ],
)
def test_what_it_cannot_do_gives_a_warning(arguments, message):
    with pytest.warns(UserWarning, match=message):
        session = lowp.onnx.InferenceSession(MODEL, bits=8, **arguments)
    assert session.get_providers() == [CPU]


@pytest.mark.parametrize("arguments", [([CPU],), (None, CPU)])
def test_misplaced_providers_are_refused(arguments):
    with pytest.raises(TypeError, match="providers"):
        lowp.onnx.InferenceSession(MODEL, *arguments)
