"""Times lowp.gpu against a shader with one thread per output, which is where a GPU matmul starts.

    python benchmarks/gpu.py [--size 512] [--repeats 5]

Operands are on the device already, and each time runs until the device has finished. LOWP_GPU_BACKEND picks one
of wgpu's back ends; `lowp bench --gpu` times CUDA.
The exit status is 1 if the tiled float32 kernel is less than 3 times as fast as the naive shader.
"""

from __future__ import annotations

import argparse
import sys
from functools import partial

import numpy as np

import lowp
import lowp.gpu
from lowp.gpu._choice import current_device
from lowp.gpu._device import buffer_size
from lowp.gpu._timing import best_seconds
from lowp.gpu._wgpu.program import BufferWindow, ShaderDispatch
from lowp.gpu._wgpu.source import Shader

REQUIRED_SPEEDUP = 3

NAIVE = Shader(
    """
    @group(0) @binding(0) var<uniform> sizes: vec4<u32>;  // m, k, n
    @group(0) @binding(1) var<storage, read> a: array<f32>;
    @group(0) @binding(2) var<storage, read> b: array<f32>;
    @group(0) @binding(3) var<storage, read_write> out: array<f32>;

    @compute @workgroup_size(16, 8)
    fn main(@builtin(global_invocation_id) at: vec3<u32>) {
        if at.y < sizes.x && at.x < sizes.z {
            var sum = 0.0;
            for (var k = 0u; k < sizes.y; k++) {
                sum += a[at.y * sizes.y + k] * b[k * sizes.z + at.x];
            }
            out[at.y * sizes.z + at.x] = sum;
        }
    }
    """,
    ("uniform", "read-only-storage", "read-only-storage", "storage"),
)


def naive_matmul(a: lowp.gpu.DeviceArray, b: lowp.gpu.DeviceArray) -> lowp.gpu.DeviceArray:
    (m, k), n = a.shape, b.shape[1]
    device = current_device()
    out = device.call(device.empty, buffer_size(4 * m * n))
    buffers = a._buffer, b._buffer, out
    windows = [BufferWindow(place, 0, buffer.size, b"") for place, buffer in enumerate(buffers)]
    sizes, grid = device.upload(np.uint32([m, k, n, 0])), (-(-n // 16), -(-m // 8), 1)
    device.call(device.dispatch, ShaderDispatch(NAIVE, sizes, windows, grid, m * k * n), buffers)
    return lowp.gpu.DeviceArray(out, (m, n), a.dtype)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=512, help="M, K and N (default: %(default)s)")
    parser.add_argument("--repeats", type=int, default=5, help="runs to take the best of (default: %(default)s)")
    args = parser.parse_args()
    if current_device().adapter.backend == "cuda":
        parser.error("the naive shader needs wgpu; set LOWP_GPU_BACKEND=vulkan")

    # Small integers are exact in every dtype, so each result can be checked for equality before it is timed.
    a, b = np.random.default_rng(0).integers(-4, 5, (2, args.size, args.size))
    exact = a.astype(np.float64) @ b
    print(f"{current_device().adapter}\n\n{'MxKxN':<18}{'dtype':<9}{'kernel':<20}{'ms':>9}{'GOPS':>10}")

    def measure(kernel, product, left, *operands) -> float:
        rows = left.shape[0]
        result = np.asarray(product(left, *operands))
        np.testing.assert_array_equal(result, exact[:rows].astype(result.dtype))
        seconds = best_seconds(partial(product, left, *operands), current_device().wait, args.repeats)
        shape, gops = f"{rows}x{args.size}x{args.size}", 2e-9 * rows * args.size**2 / seconds
        print(f"{shape:<18}{left.dtype.name:<9}{kernel:<20}{1e3 * seconds:>9.2f}{gops:>10.2f}", flush=True)
        return seconds

    naive = measure("naive", naive_matmul, *(lowp.gpu.array(x.astype(np.float32)) for x in (a, b)))
    times = {}
    for rows in (args.size, 1):
        for dtype in ("float32", "float16", "int8"):
            left, right = lowp.gpu.array(a[:rows].astype(dtype)), lowp.gpu.array(b.astype(dtype))
            kernel = lowp.gpu.explain(left, right).kernel
            times[rows, dtype] = measure(kernel, lowp.gpu.matmul, left, right)
            measure(f"{kernel}, prepared", lowp.gpu.prepare(right), left)

    speedup = naive / times[args.size, "float32"]
    print(f"\nfloat32 runs at {speedup:.1f}x the naive shader; {REQUIRED_SPEEDUP}x is required")
    return int(speedup < REQUIRED_SPEEDUP)


if __name__ == "__main__":
    sys.exit(main())
