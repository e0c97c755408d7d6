"""LOWP_GPU_BACKEND picks the back end. With no adapter the tests skip, or fail if LOWP_REQUIRE_GPU=1.

LOWP_CUDA_MODEL=90, or another compute capability, puts a model of that GPU in the place of NVIDIA's driver.
"""

import os

import pytest
from gpu import fake_cuda
from gpu.cuda_variants import VARIANTS

from lowp.gpu import _choice
from lowp.gpu._cuda.device import CudaDevice
from lowp.gpu._driver import exclusive
from lowp.gpu._wgpu.device import WgpuDevice

# The least that an OpenGL ES 3.1 device offers, except for sizes, which are tiny so that small products are split.
SMALL_LIMITS = {
    "max-storage-buffers-per-shader-stage": 4,
    "max-compute-invocations-per-workgroup": 128,
    "max-compute-workgroup-storage-size": 16352,
    "min-storage-buffer-offset-alignment": 256,
    "max-storage-buffer-binding-size": 2048,
    "max-compute-workgroups-per-dimension": 2,
    "max-buffer-size": 2**20,
}

_FAKE_DRIVER = fake_cuda.install_if_asked()


@pytest.fixture(scope="session")
def device():
    try:
        opened = _choice.current_device()
    except (ImportError, RuntimeError) as error:
        if os.environ.get("LOWP_REQUIRE_GPU") == "1":
            raise
        pytest.skip(str(error))
    yield opened
    if isinstance(opened, CudaDevice):
        assert set(opened._functions) <= set(VARIANTS), "the tests with ptxas miss a kernel"


@pytest.fixture(scope="session")
def wgpu_device(device):
    if not isinstance(device, WgpuDevice):
        pytest.skip("for the wgpu back end")
    return device


@pytest.fixture(scope="session")
def cuda_device(device):
    if not isinstance(device, CudaDevice):
        assert not _FAKE_DRIVER or os.environ.get("LOWP_GPU_BACKEND"), "the model failed the known answers"
        pytest.skip("for the CUDA back end; LOWP_CUDA_MODEL=90 runs it with no GPU")
    return device


@pytest.fixture
def fake_driver(cuda_device):
    if not _FAKE_DRIVER:
        pytest.skip("for the model of an NVIDIA GPU")
    return _FAKE_DRIVER


@pytest.fixture(scope="session")
def second_device(wgpu_device):
    return exclusive(WgpuDevice)(wgpu_device.adapter, SMALL_LIMITS)


@pytest.fixture
def small_device(second_device, monkeypatch):
    """Runs a test on a device where wgpu itself enforces SMALL_LIMITS."""
    monkeypatch.setitem(_choice._open_devices, second_device.adapter, second_device)
    return second_device
