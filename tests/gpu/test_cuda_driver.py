"""Choosing CUDA, falling back from it, and what the stand-in for the driver refuses."""

import ctypes
import re

import numpy as np
import pytest

from lowp import gpu
from lowp.gpu import _choice
from lowp.gpu._cuda.driver import DriverError, bindings, call, survey
from lowp.gpu._cuda.launch import KernelLaunch, Pointer, TensorMap, _tensor_map_encoder
from lowp.gpu._cuda.plain_kernels import LineSums

X = np.ones((2, 2), np.float32)


@pytest.fixture
def unopened(fake_driver, monkeypatch):
    """As in a process that has not yet used a GPU, and names no back end."""
    monkeypatch.delenv("LOWP_GPU_BACKEND", raising=False)
    monkeypatch.setattr(_choice, "_open_devices", {})
    monkeypatch.setattr(_choice, "_cuda_failures", {})
    survey.cache_clear()
    yield
    for device in _choice._open_devices.values():
        device.wait()
    survey.cache_clear()
    fake_driver.recover()


@pytest.mark.usefixtures("unopened")
def test_cuda_comes_first_and_old_gpus_are_left_to_wgpu(fake_driver):
    first, second, *others = gpu.adapters()
    sm = fake_driver.capabilities[0]
    assert str(first) == f"Model of sm_{sm} on cuda (discrete GPU; CUDA 13.0, device 0, sm_{sm})"
    assert second.backend == "cuda"
    assert "cuda" not in {adapter.backend for adapter in others}
    assert not _choice._open_devices


@pytest.mark.usefixtures("unopened")
def test_an_older_driver_gets_no_ptx_that_is_too_new(fake_driver, monkeypatch):
    monkeypatch.setattr(fake_driver, "version", 12020)
    large = np.broadcast_to(np.float16(1), (4096, 4096))
    plan = gpu.explain(large, large)
    assert (plan.backend, plan.kernel, plan.tile) == ("cuda", "mma", (128, 128))


FAULTS = {
    "float32": (lambda text: text.replace("add.rn.f32", "sub.rn.f32"), "few_rows kernel got .* float32 results wrong"),
    "float16": (
        lambda text: re.sub(r"(f16x2.f32 \S+) (\S+), (\S+);", r"\1 \3, \2;", text),
        "mma kernel got .* float16 results wrong",
    ),
    "8 bits": (lambda text: text.replace("1073741824", "0"), "mma kernel got .* uint8 results wrong"),
    "a crash": (lambda text: text.replace("min.u32", "max.u32"), "CUDA_ERROR_ILLEGAL_ADDRESS"),
    "a refusal": (lambda text: text.replace("sm_80", "sm_999"), "CUDA_ERROR_NO_BINARY_FOR_GPU"),
}


@pytest.mark.usefixtures("unopened")
@pytest.mark.parametrize(("edit", "message"), FAULTS.values(), ids=FAULTS)
def test_a_failed_check_warns_once_and_uses_wgpu(fake_driver, monkeypatch, recwarn, edit, message):
    monkeypatch.setattr(fake_driver, "edit", edit)
    with pytest.warns(RuntimeWarning, match=f"failed lowp's check .*{message}.* will use wgpu"):
        assert gpu.matmul(X, X).tolist() == [[2, 2]] * 2
    assert gpu.explain(X, X).adapter == gpu.adapters()[0]
    assert gpu.adapters()[0].backend != "cuda"
    assert not recwarn
    monkeypatch.setenv("LOWP_GPU_BACKEND", "cuda")
    with pytest.raises(RuntimeError, match=f"no GPU adapter for LOWP_GPU_BACKEND=cuda.*{message}"):
        gpu.matmul(X, X)


def test_running_out_of_memory_frees_the_spare_and_then_is_an_error(cuda_device, fake_driver, monkeypatch):
    x = np.zeros(2**20, np.int8)
    cuda_device.call(cuda_device._collect)
    cuda_device.call(cuda_device._free_spare)
    monkeypatch.setattr(fake_driver, "memory_bytes", sum(fake_driver.memory.sizes.values()) + 2 * x.nbytes)
    queued = gpu.matmul(gpu.array(x.reshape(-1, 2**12)[:16]), np.ones(2**12, np.int8))
    gpu.array(x)
    kept = gpu.array(np.append(x, x[:999]))
    with pytest.raises(MemoryError, match="has no memory left for 1048576 bytes"):
        gpu.array(x)
    assert not np.asarray(queued).any()
    assert not np.asarray(kept).any()


def launch(device, grid=(1, 1, 1), block=(256, 1, 1), shared_bytes=0):
    loaded = device.load(KernelLaunch(LineSums("s8"), grid, dict.fromkeys(["pitch", "lines", "source", "out"], 0)))
    function, *_, stream, places, extra = loaded._arguments
    call("cuLaunchKernel", function, *grid, *block, shared_bytes, stream, places, extra)


def encode(address=4096, rows=8, depth=16, pitch=16, tile_rows=8):
    return TensorMap(Pointer(0), rows, depth, pitch, tile_rows).encode(address)


def encode_into(offset):
    room, sizes, steps = np.zeros(512, np.uint8).ctypes, np.uint64([16, 8]).ctypes, np.uint32([16, 8, 1, 1]).ctypes
    target = room.data + -room.data % 128 + offset
    if status := _tensor_map_encoder()(target, 0, 2, 4096, sizes, sizes, steps, steps.data + 8, 0, 3, 0, 0):
        raise DriverError("cuTensorMapEncodeTiled", bindings().CUresult(status))


REFUSALS = {
    "no bytes": (lambda _: call("cuMemAlloc", 0), "INVALID_VALUE"),
    "a stray free": (lambda _: call("cuMemFree", 4096), "INVALID_VALUE"),
    "a stray copy": (
        lambda d: call("cuMemcpyDtoHAsync", ctypes.addressof(ctypes.c_int()), 4096, 4, d._stream),
        "INVALID_VALUE",
    ),
    "no such stream": (lambda _: call("cuStreamSynchronize", bindings().CUstream(77)), "INVALID_HANDLE"),
    "no blocks": (lambda d: launch(d, grid=(0, 1, 1)), "INVALID_VALUE"),
    "a tall grid": (lambda d: launch(d, grid=(1, 65536, 1)), "INVALID_VALUE"),
    "the wrong block": (lambda d: launch(d, block=(128, 1, 1)), "INVALID_VALUE"),
    "shared memory not asked for": (lambda d: launch(d, shared_bytes=2**16), "INVALID_VALUE"),
    "a map in misaligned memory": (lambda _: encode_into(16), "INVALID_VALUE|NOT_SUPPORTED"),
    "a misaligned map": (lambda _: encode(address=4100), "INVALID_VALUE|NOT_SUPPORTED"),
    "a map's odd pitch": (lambda _: encode(pitch=24), "INVALID_VALUE|NOT_SUPPORTED"),
    "an empty map": (lambda _: encode(rows=0), "INVALID_VALUE|NOT_SUPPORTED"),
    "a map's tall box": (lambda _: encode(tile_rows=257), "INVALID_VALUE|NOT_SUPPORTED"),
}


@pytest.mark.usefixtures("fake_driver")
@pytest.mark.parametrize(("attempt", "status"), REFUSALS.values(), ids=REFUSALS)
def test_the_stand_in_refuses_what_the_driver_does(cuda_device, attempt, status):
    with pytest.raises(DriverError, match=status):
        cuda_device.call(attempt, cuda_device)


@pytest.mark.usefixtures("fake_driver")
def test_the_stand_in_needs_a_context_and_then_takes_sound_calls(cuda_device):
    with pytest.raises(DriverError, match="INVALID_CONTEXT"):
        call("cuMemAlloc", 64)
    cuda_device.call(launch, cuda_device)
    if cuda_device.chip.hopper:
        cuda_device.call(encode)
        cuda_device.call(encode_into, 64)
