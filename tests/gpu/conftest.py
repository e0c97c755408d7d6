"""LOWP_GPU_BACKEND picks the back end. With no adapter the tests skip, or fail if LOWP_REQUIRE_GPU=1."""

import os

import pytest

from lowp.gpu import _choice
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


@pytest.fixture(scope="session")
def device():
    try:
        return _choice.current_device()
    except (ImportError, RuntimeError) as error:
        if os.environ.get("LOWP_REQUIRE_GPU") == "1":
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def wgpu_device(device):
    if not isinstance(device, WgpuDevice):
        pytest.skip("for the wgpu back end")
    return device


@pytest.fixture(scope="session")
def second_device(wgpu_device):
    return exclusive(WgpuDevice)(wgpu_device.adapter, SMALL_LIMITS)


@pytest.fixture
def small_device(second_device, monkeypatch):
    """Runs a test on a device where wgpu itself enforces SMALL_LIMITS."""
    monkeypatch.setitem(_choice._open_devices, second_device.adapter, second_device)
    return second_device
