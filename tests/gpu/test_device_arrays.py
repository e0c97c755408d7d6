import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from gpu.oracles import assert_same, exact_codes, exact_sums, random_array

import lowp
from lowp import FixedPoint, gpu
from lowp.gpu import _matmul
from lowp.gpu._array import to_device
from lowp.gpu._wgpu import device as _device

pytestmark = pytest.mark.usefixtures("device")


def count_calls(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or method(*arguments))
    return calls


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


def test_the_host_runs_only_so_far_ahead_of_the_device(wgpu_device, monkeypatch):
    x = gpu.array(np.ones((23, 23), np.float32))
    results = [gpu.matmul(x, x)]
    wgpu_device.call(wgpu_device._free_spare)
    wgpu_device.wait()
    monkeypatch.setattr(_device, "_MAX_BACKLOG", 3 * x._buffer.size)
    waits = count_calls(monkeypatch, wgpu_device, "finish")
    results += [gpu.matmul(x, x) for _ in range(10)]
    assert len(waits) == 3


def test_small_products_are_submitted_together_and_a_large_one_at_once(wgpu_device, monkeypatch):
    x = gpu.array(np.ones((4, 4), np.float32))
    np.asarray(gpu.matmul(x, x))
    submissions = count_calls(monkeypatch, wgpu_device, "_submit")
    for _ in range(2 * _device._SUBMIT_COUNT):
        gpu.matmul(x, x)
    assert len(submissions) == 2
    monkeypatch.setattr(_device, "_SUBMIT_WORK", 4**3)
    gpu.matmul(x, x)
    assert len(submissions) == 3


@pytest.mark.parametrize("prepared", [False, True])
def test_a_repeated_call_plans_uploads_and_allocates_nothing(device, prepared, monkeypatch):
    random = np.random.default_rng(0)
    a, b = random_array(random, (3, 20), np.uint8), random_array(random, (20, 7), np.int8)
    options = {"a_zero_point": 3, "bias": np.arange(7), "output": FixedPoint.from_scale(np.full(7, 0.01))}
    left, right = gpu.array(a), gpu.array(b)
    call = partial(gpu.prepare(b, **options), left) if prepared else partial(gpu.matmul, left, right, **options)
    call()
    with monkeypatch.context() as patch:
        patch.delattr(_matmul, "check_arguments")
        for name in ("program", "write", "_allocate"):
            patch.setattr(device, name, None)
        result = call()
    assert_same(result, lowp.matmul(a, b, **options), np.int8)


def test_a_repeated_call_sees_options_that_changed():
    x, bias = np.ones((2, 2), np.int8), np.array([1, 2])
    assert gpu.matmul(x, x, bias=bias)[0].tolist() == [3, 4]
    bias[0] = 5
    assert gpu.matmul(x, x, bias=bias)[0].tolist() == [7, 4]
    assert gpu.matmul(x, x, a_zero_point=1)[0].tolist() == [0, 0]
    for bad in (1.0, True):
        with pytest.raises(TypeError, match="a_zero_point must hold integers"):
            gpu.matmul(x, x, a_zero_point=bad)


def test_memory_that_is_used_again_changes_no_queued_result():
    random = np.random.default_rng(0)
    b, stage = random_array(random, (7, 7), np.int8), FixedPoint.from_scale(1 / 200)
    inputs, layer = random_array(random, (9, 3, 7), np.int8), gpu.prepare(b, output=stage)
    results = [layer(layer(layer(gpu.array(x)))) for x in inputs]
    for _ in range(3):
        inputs = exact_codes(exact_sums(inputs, b), stage)
    assert_same(np.array(results), inputs, np.int8)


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
        patch.setattr(device, "read", None)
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


def test_memory_is_freed_with_its_owner_but_for_a_bounded_spare(device, monkeypatch):
    x = np.zeros(2**22, np.int8)
    device.call(device._collect)
    device.call(device._free_spare)
    monkeypatch.setattr(device, "_most_spare_bytes", x.nbytes)
    freed = count_calls(monkeypatch, device, "_free")
    first, second = gpu.array(x), gpu.prepare(x.reshape(2048, 2048))
    keys = first._buffer.key, second._buffer.key
    assert second.nbytes == x.nbytes
    del first, second
    assert freed[-1] == ([keys[0]],)
    assert gpu.array(x)._buffer.key == keys[1]


def test_new_values_and_sizes_compile_nothing(wgpu_device):
    gpu.matmul(np.ones((2, 3), np.int8), np.ones((3, 5), np.int8), a_zero_point=1, output=FixedPoint(1, 1))
    compiled = len(wgpu_device._pipelines)
    stage = FixedPoint(9, 2, dtype=np.int16, rounding="single")
    gpu.matmul(np.ones((3, 7), np.uint8), np.ones((7, 2), np.int8), a_zero_point=3, output=stage)
    assert len(wgpu_device._pipelines) == compiled


def test_threads_share_the_device_and_a_layer():
    b = random_array(np.random.default_rng(0), (33, 17), np.int8)
    layer = gpu.prepare(b)

    def check(seed):
        a = random_array(np.random.default_rng(seed), (1 + seed % 9, 33), np.int8)
        assert_same(layer(gpu.array(a)), exact_sums(a, b), np.int32)
        assert_same(gpu.matmul(a, b, a_zero_point=seed), exact_sums(a, b, seed), np.int32)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(check, range(60)))


def test_an_interrupted_download_keeps_its_promise_until_the_next(wgpu_device, monkeypatch):
    waited = []

    def interrupt(promise):
        waited.append(promise)
        raise KeyboardInterrupt

    on_device = gpu.array(np.int8([1, 2, 3]))
    with monkeypatch.context() as patch:
        patch.setattr("wgpu.GPUPromise.sync_wait", interrupt)
        with pytest.raises(KeyboardInterrupt):
            np.asarray(on_device)
    assert wgpu_device._promises == waited
    assert np.asarray(on_device).tolist() == [1, 2, 3]
    assert wgpu_device._promises == []


@pytest.mark.parametrize("after_submitting", [False, True])
def test_ctrl_c_during_a_submission_runs_its_products_exactly_once(wgpu_device, after_submitting, monkeypatch):
    queue = wgpu_device._device.queue

    def interrupt(commands, submit=queue.submit):
        if after_submitting:
            submit(commands)
        raise KeyboardInterrupt

    double = gpu.prepare(2 * np.eye(4, dtype=np.float32))
    double(np.zeros((4, 4), np.float32))
    x = double(gpu.array(np.ones((4, 4), np.float32)))
    x = double(x)  # its result takes the first operand's memory, so running both again would double it again
    with monkeypatch.context() as patch:
        patch.setattr(queue, "submit", interrupt)
        with pytest.raises(KeyboardInterrupt):
            wgpu_device.wait()
    assert_same(x, np.full((4, 4), 4), np.float32)
