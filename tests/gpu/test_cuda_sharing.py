"""CUDA tensors in and out through DLPack. On the model, NumPy and torch's CPU build make and take the capsules."""

import ctypes
import gc
import weakref

import numpy as np
import pytest
from gpu.oracles import assert_same, exact_sums, random_array

from lowp import gpu
from lowp.gpu._cuda.driver import bindings, call

CPU, CUDA = 1, 2
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def device_in(capsule):
    """A DLTensor's device follows its data pointer."""
    return (ctypes.c_int32 * 2).from_address(capsule_pointer(capsule, b"dltensor") + 8)


class Tensor:
    """Another library's tensor, whose work goes to `stream`. `view` is a host array in the model's memory."""

    def __init__(self, view, device, stream=1):
        self.view, self.device, self.stream = view, device, stream

    def __dlpack_device__(self):
        return CUDA, self.device.chip.ordinal

    def __dlpack__(self, *, stream=None):
        if stream not in (-1, self.stream):
            self.device.call(self._order, stream or 1)
        capsule = self.view.__dlpack__()
        device_in(capsule)[:] = self.__dlpack_device__()
        return capsule

    def _order(self, stream):
        event = call("cuEventCreate", 2)
        call("cuEventRecord", event, bindings().CUstream(self.stream))
        call("cuStreamWaitEvent", bindings().CUstream(stream), event, 0)


class Consumed:
    """Hands a CUDA capsule to a consumer on the host."""

    def __init__(self, capsule):
        assert device_in(capsule)[0] == CUDA
        device_in(capsule)[:] = CPU, 0
        self.capsule = capsule

    def __dlpack_device__(self):
        return CPU, 0

    def __dlpack__(self, **_):
        return self.capsule


@pytest.fixture
def on_device(fake_driver):
    """Copies an array to an allocation of exactly its size, and gives a view of that."""

    def place(values):
        memory = fake_driver.memory
        view = memory.span(memory.allocate(values.nbytes), values.nbytes).view(values.dtype).reshape(values.shape)
        view[...] = values
        return view

    return place


@pytest.fixture
def side_stream(cuda_device, fake_driver):
    return int(cuda_device.call(call, "cuStreamCreate", 1))


def synchronize(device, stream):
    device.call(call, "cuStreamSynchronize", bindings().CUstream(stream))


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "uint8"])
def test_a_tensor_passes_in_and_out_with_no_copy(cuda_device, fake_driver, on_device, dtype):
    a, b = (np.random.default_rng(0).integers(0, 5, shape).astype(dtype) for shape in [(2, 3, 7), (7, 5)])
    left, right = Tensor(on_device(a), cuda_device), Tensor(on_device(b), cuda_device)
    gpu.matmul(left, right)
    assert gpu.array(left)._buffer.key == left.view.ctypes.data
    fake_driver.calls.clear()
    result = gpu.matmul(left, right)
    shared = np.from_dlpack(Consumed(result.__dlpack__(stream=1)))
    assert not [name for name in fake_driver.calls if "Memcpy" in name or "Synchronize" in name]
    assert (result.__dlpack_device__(), shared.ctypes.data) == ((CUDA, 0), result._buffer.key)
    synchronize(cuda_device, 1)
    assert_same(shared, a.astype(int) @ b, result.dtype)


def test_torch_makes_and_takes_the_capsules(cuda_device, on_device):
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(on_device(np.arange(12, dtype=np.float16).reshape(3, 4)))
    result = gpu.matmul(Tensor(x, cuda_device), Tensor(x.T, cuda_device))
    shared = torch.from_dlpack(Consumed(result.__dlpack__(stream=1, max_version=(1, 0))))
    synchronize(cuda_device, 1)
    assert torch.equal(shared, x @ x.T)
    with pytest.raises(TypeError, match="a must be float16, float32, int8 or uint8, not bfloat16"):
        gpu.matmul(Tensor(x.view(torch.bfloat16), cuda_device), result)
    with pytest.raises(TypeError, match=r"b is a CUDA Tensor that cannot be shared: .*detach"):
        gpu.matmul(result, Tensor(x.requires_grad_(), cuda_device))


@pytest.mark.parametrize(
    "pick",
    [
        pytest.param(lambda x: x.T, id="transposed"),
        pytest.param(lambda x: x[::-1, :, ::2, 1:], id="reversed and strided"),
        pytest.param(lambda x: x.reshape(-1)[1:], id="misaligned"),
        pytest.param(lambda x: np.lib.stride_tricks.as_strided(x, (3, 5), (0, x.itemsize)), id="broadcast"),
        pytest.param(lambda x: x[:, :0], id="empty"),
        pytest.param(lambda x: x[1, 1, 1, 1, ...], id="scalar"),
    ],
)
@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_any_strides(cuda_device, on_device, pick, dtype):
    view = pick(on_device(random_array(np.random.default_rng(0), (2, 3, 4, 5), dtype)))
    shared = gpu.array(Tensor(view, cuda_device))
    assert_same(shared, view, dtype)
    assert not view.size or shared._buffer.key % 16 == 0


def test_a_product_waits_for_the_stream_that_fills_its_operand(cuda_device, fake_driver, on_device, side_stream):
    view, layer = on_device(np.zeros((2, 16), np.int8)), gpu.prepare(np.ones((16, 8), np.int8))
    fake_driver.stream(side_stream).work.append(lambda: view.fill(3))
    assert_same(layer(Tensor(view, cuda_device, side_stream)), np.full((2, 8), 48), np.int32)


@pytest.mark.parametrize("ordered", [True, False])
def test_a_consumers_stream_waits_for_the_product(cuda_device, side_stream, ordered):
    a, b = random_array(np.random.default_rng(int(ordered)), (2, 16, 16), np.int8)
    result = gpu.matmul(gpu.array(a), gpu.array(b))
    shared = np.from_dlpack(Consumed(result.__dlpack__(stream=side_stream if ordered else -1)))
    synchronize(cuda_device, side_stream)
    assert np.array_equal(shared, exact_sums(a, b)) == ordered


def test_an_operand_is_kept_until_the_product_has_run(cuda_device, on_device, side_stream):
    layer, other = gpu.prepare(np.ones((16, 8), np.int8)), gpu.array(np.ones((2, 16), np.int8))
    layer(other)
    tensor = Tensor(on_device(np.ones((2, 16), np.int8)), cuda_device, side_stream)
    alive = weakref.ref(tensor.view)
    layer(tensor)
    del tensor
    layer(other)
    gc.collect()
    assert alive() is not None
    synchronize(cuda_device, 1)
    layer(other)
    assert alive() is None


def test_a_result_is_not_reused_while_a_consumer_has_it_or_reads_it(cuda_device, fake_driver, side_stream):
    layer = gpu.prepare(np.ones((16, 8), np.int8))
    ones, twos = (gpu.array(np.full((7, 16), value, np.int8)) for value in (1, 2))
    shared = np.from_dlpack(Consumed(layer(ones).__dlpack__(stream=side_stream)))
    address, seen = shared.ctypes.data, []
    kept = layer(twos)
    assert kept._buffer.key != address
    fake_driver.stream(side_stream).work.append(lambda: seen.append(fake_driver.memory.span(address, 1)[0]))
    del shared
    again = layer(twos)
    assert again._buffer.key == address
    assert np.asarray(again)[0, 0] == 32
    synchronize(cuda_device, side_stream)
    assert seen == [16]


def test_a_layer_copies_the_tensors_that_it_is_given(cuda_device, on_device):
    b, c = (Tensor(on_device(np.ones(shape, np.float32)), cuda_device) for shape in [(2, 3), (3,)])
    layer = gpu.prepare(b, beta=1, c=c)
    b.view[...] = c.view[...] = 9
    assert layer(np.ones(2, np.float32)).tolist() == [3, 3, 3]


def test_a_tensor_picks_its_own_device_and_leaves_the_threads_as_it_was(cuda_device, fake_driver, on_device):
    second = gpu._choice.cuda_device("x", 1)
    x = Tensor(on_device(np.ones((4, 4), np.float32)), second)
    result = gpu.matmul(x, np.ones(4, np.float32))
    assert (result.__dlpack_device__(), np.asarray(result).tolist()) == ((CUDA, 1), [4] * 4)
    assert list(device_in(capsule := result.__dlpack__())) == [CUDA, 1], capsule
    assert fake_driver.stack == []
    with pytest.raises(ValueError, match="operands must share a device"):
        gpu.matmul(x, Tensor(x.view, cuda_device))


def test_the_options_of_dlpack(cuda_device, fake_driver):
    x = gpu.array(np.int8([1, 2, 3]))
    copy = np.from_dlpack(Consumed(x.__dlpack__(copy=True, dl_device=(CUDA, 0))))
    synchronize(cuda_device, 1)
    assert copy.tolist() == [1, 2, 3]
    assert copy.ctypes.data != x._buffer.key
    assert list(device_in(capsule := x.__dlpack__(dl_device=(CPU, 0)))) == [CPU, 0], capsule
    with pytest.raises(BufferError, match="cannot be shared as dl_device"):
        x.__dlpack__(dl_device=(CPU, 0), copy=False)
    with pytest.raises(ValueError, match=r"stream must be .*, not 0"):
        x.__dlpack__(stream=0)


class Unreachable:
    def __dlpack_device__(self):
        return CUDA, 99


@pytest.mark.usefixtures("device")
def test_a_tensor_on_a_device_that_lowp_cannot_use_is_refused():
    with pytest.raises(TypeError, match=r"b is on CUDA device 99, which lowp cannot use \(.+\); copy it to the host"):
        gpu.matmul(np.ones(1, np.int8), Unreachable())


@pytest.mark.usefixtures("wgpu_device")
def test_wgpus_memory_is_not_shared():
    with pytest.raises(BufferError, match=r"only CUDA memory can be shared.* np.asarray"):
        gpu.array(np.int8([1])).__dlpack__()


@pytest.mark.usefixtures("cuda_device")
def test_real_torch_tensors_on_a_stream_of_their_own():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs torch's CUDA build, and a GPU")
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.randint(-3, 4, (1024, 1024), device="cuda").half()
        assert torch.equal(torch.from_dlpack(gpu.matmul(x, x.T)), (x.double() @ x.double().T).half())
