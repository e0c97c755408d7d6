import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gpu.oracles import assert_same, exact_codes, exact_sums, random_array

from lowp import FixedPoint, gpu
from lowp.gpu import _device
from lowp.gpu._array import to_device

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "uint8"])
@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (2, 3, 5)])
def test_arrays_come_back_unchanged(dtype, shape):
    x = random_array(np.random.default_rng(0), shape, dtype)
    on_device = gpu.array(x)
    for name in ("shape", "dtype", "ndim", "size", "nbytes"):
        assert getattr(on_device, name) == getattr(x, name)
    assert_same(on_device, x, dtype)
    assert_same(np.asarray(on_device, np.float64), x, np.float64)
    assert gpu.array(on_device) is on_device


@pytest.mark.parametrize("size", [_device._LARGE_BYTES - 1, _device._PIECE_BYTES, _device._PIECE_BYTES + 1])
def test_transfers_of_each_size(size):
    x = random_array(np.random.default_rng(0), size, np.int8)
    assert_same(gpu.array(x), x, np.int8)


def test_checking_an_allocation_leaves_it_zero(device):
    assert not device.download(device.zeros(_device._LARGE_BYTES), np.dtype(np.uint8), 64).any()


def test_the_host_runs_only_so_far_ahead_of_the_device(device, monkeypatch):
    x = gpu.array(np.ones((16, 16), np.float32))
    device.wait()
    monkeypatch.setattr(_device, "_MAX_BACKLOG", 3 * x.nbytes)
    waits, wait = [], device._wait
    monkeypatch.setattr(device, "_wait", lambda: waits.append(wait()))
    for _ in range(10):
        gpu.matmul(x, x)
    assert len(waits) == 3


def test_an_array_shares_no_memory_with_the_host():
    x = np.ones(3, np.float32)
    on_device = gpu.array(x)
    x[0] = np.asarray(on_device)[1] = 5
    assert np.asarray(on_device).tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match="copy=False"):
        on_device.__array__(copy=False)


def test_other_dtypes_are_refused():
    with pytest.raises(TypeError, match="x must be float16, float32, int8 or uint8, not float64"):
        gpu.array([1.0])


def test_a_chain_copies_nothing_back(device, monkeypatch):
    random = np.random.default_rng(0)
    x, first, second = (random_array(random, shape, np.int8) for shape in [(3, 21), (21, 13), (13,)])
    stage = FixedPoint.from_scale(1 / 300, zero_point=5)
    with monkeypatch.context() as patch:
        patch.delattr(type(device), "download")
        hidden = gpu.prepare(first, output=stage)(gpu.array(x))
        result = gpu.matmul(hidden, second, a_zero_point=5)
    assert isinstance(result, gpu.DeviceArray)
    assert_same(result, exact_sums(exact_codes(exact_sums(x, first), stage), second, 5), np.int32)


def test_one_array_can_be_every_operand():
    x = np.arange(9, dtype=np.float32).reshape(3, 3)
    on_device = gpu.array(x)
    assert_same(gpu.matmul(on_device, on_device, beta=1, c=on_device), x @ x + x, np.float32)
    assert_same(gpu.prepare(on_device, beta=1, c=on_device)(x), x @ x + x, np.float32)
    assert isinstance(gpu.matmul(x, x, beta=1, c=on_device), gpu.DeviceArray)


def test_operands_on_two_devices_are_refused(second_device):
    x = np.ones((2, 2), np.float32)
    with pytest.raises(ValueError, match="operands must share a device"):
        gpu.matmul(gpu.array(x), to_device(second_device, "x", x))


def test_gpu_memory_is_not_pickled():
    x = np.ones((2, 2), np.float32)
    for value in (gpu.array(x), gpu.prepare(x)):
        with pytest.raises(TypeError, match="GPU memory cannot be pickled"):
            pickle.dumps(value)


def test_memory_is_freed_with_its_owner(device):
    x = np.ones((3, 3), np.int8)
    before = set(device._buffers)
    layer = gpu.prepare(x)
    result = layer(gpu.array(x))
    assert len(set(device._buffers) - before) == 2
    assert layer.nbytes >= x.nbytes
    del layer, result
    assert set(device._buffers) <= before


def test_new_values_and_sizes_compile_nothing(device):
    gpu.matmul(np.ones((2, 3), np.int8), np.ones((3, 5), np.int8), output=FixedPoint(1, 1))
    compiled = len(device._pipelines)
    stage = FixedPoint(9, 2, dtype=np.int16, rounding="single")
    gpu.matmul(np.ones((3, 7), np.uint8), np.ones((7, 2), np.int8), a_zero_point=3, output=stage)
    assert len(device._pipelines) == compiled


def test_threads_share_the_device_and_a_layer():
    b = random_array(np.random.default_rng(0), (33, 17), np.int8)
    layer = gpu.prepare(b)

    def check(seed):
        a = random_array(np.random.default_rng(seed), (1 + seed % 9, 33), np.int8)
        assert_same(layer(gpu.array(a)), exact_sums(a, b), np.int32)
        assert_same(gpu.matmul(a, b, a_zero_point=seed), exact_sums(a, b, seed), np.int32)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(check, range(60)))


def test_an_interrupted_download_keeps_its_promise_until_the_next(device, monkeypatch):
    waited = []

    def interrupt(promise):
        waited.append(promise)
        raise KeyboardInterrupt

    on_device = gpu.array(np.int8([1, 2, 3]))
    with monkeypatch.context() as patch:
        patch.setattr("wgpu.GPUPromise.sync_wait", interrupt)
        with pytest.raises(KeyboardInterrupt):
            np.asarray(on_device)
    assert device._promises == waited
    assert np.asarray(on_device).tolist() == [1, 2, 3]
    assert device._promises == []
