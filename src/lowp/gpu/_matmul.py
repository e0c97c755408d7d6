"""The GPU's front end: `matmul`, `prepare` and `explain`."""

from __future__ import annotations

from typing import Any

import numpy as np

from lowp._spec.problem import Spec
from lowp._spec.stages import RAW_SUMS, Stage
from lowp.gpu._arguments import FloatProblem, Operand, Options, as_operand, check_arguments, check_layer_options
from lowp.gpu._array import DeviceArray, to_device
from lowp.gpu._device import Buffer, Device, current_device
from lowp.gpu._panels import panel_bytes, to_panels
from lowp.gpu._plan import Plan, make_schedule
from lowp.gpu._run import run


def _shared_device(**operands: object) -> Device:
    """The device that some operands are on already, or else the current one."""
    devices = {name: x._buffer.device for name, x in operands.items() if isinstance(x, DeviceArray | Layer)}
    if len(set(devices.values())) > 1:
        places = ", ".join(f"{name} is on {device.adapter}" for name, device in devices.items())
        raise ValueError(f"operands must share a device, but {places}; move one with lowp.gpu.array(np.asarray(x))")
    return next(iter(devices.values())) if devices else current_device()


def _deliver(result: DeviceArray, *operands: object) -> Any:
    if any(isinstance(x, DeviceArray) for x in operands):
        return result
    values = np.asarray(result)
    return values if values.ndim else values[()]  # a scalar, as from np.matmul


def matmul(
    a: Any,
    b: Any,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    c: Any = None,
    a_zero_point: Any = 0,
    b_zero_point: Any = 0,
    bias: Any = None,
    output: Stage = RAW_SUMS,
) -> Any:
    """`a @ b` on the GPU, with shapes as in `np.matmul`.

    For float16 or float32 operands this is `alpha * a @ b + beta * c`, summed in float32; `beta=0` ignores `c`.
    For int8 and uint8 it takes the zero points, `bias` and `output` of `lowp.matmul`, and gives the same bits.
    The result is a `DeviceArray` if `a`, `b` or `c` is one, and otherwise a NumPy array.
    """
    a, b, c = as_operand("a", a), as_operand("b", b), None if c is None else as_operand("c", c)
    problem = check_arguments(a, b, Options(alpha, beta, c, a_zero_point, b_zero_point, bias, output))
    device = _shared_device(a=a, b=b, c=c)
    schedule = make_schedule(device, a, b, problem, panels=False)
    c_buffer = to_device(device, "c", c)._buffer if isinstance(problem, FloatProblem) and problem.beta else None
    result = run(schedule, to_device(device, "a", a)._buffer, to_device(device, "b", b)._buffer, c_buffer)
    return _deliver(result, a, b, c)


def explain(
    a: Any,
    b: Any,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    c: Any = None,
    a_zero_point: Any = 0,
    b_zero_point: Any = 0,
    bias: Any = None,
    output: Stage = RAW_SUMS,
) -> Plan:
    """What `matmul` would do, or the TypeError or ValueError that it would raise. Arrays may be `lowp.Spec`s."""
    a, b, c = _describe("a", a), _describe("b", b), None if c is None else _describe("c", c)
    problem = check_arguments(a, b, Options(alpha, beta, c, a_zero_point, b_zero_point, bias, output))
    return make_schedule(_shared_device(a=a, b=b, c=c), a, b, problem, panels=False).summary()


def _describe(name: str, value: Any) -> Operand | Spec:
    return value if isinstance(value, Spec) else as_operand(name, value)


class Layer:
    """A matrix kept on the GPU in the layout that the kernels read fastest, from `prepare`. It is immutable."""

    def __init__(self, buffer: Buffer, b: Spec, options: Options) -> None:
        self._buffer, self._b, self._options = buffer, b, options
        self._c = options.c._buffer if isinstance(options.c, DeviceArray) else None

    @property
    def nbytes(self) -> int:
        """The GPU memory that this layer holds."""
        return self._buffer.size + (self._c.size if self._c else 0)

    def __call__(self, a: Any) -> Any:
        """The product of `a` and this layer: a `DeviceArray` if `a` is one, and otherwise a NumPy array."""
        a = as_operand("a", a)
        problem = check_arguments(a, self._b, self._options)
        device = _shared_device(a=a, layer=self)
        schedule = make_schedule(device, a, self._b, problem, panels=True)
        return _deliver(run(schedule, to_device(device, "a", a)._buffer, self._buffer, self._c), a)

    def __repr__(self) -> str:
        return f"<Layer {self._b.shape} {self._b.dtype} on {self._buffer.device.adapter}>"


def prepare(
    b: Any,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    c: Any = None,
    a_zero_point: Any = 0,
    b_zero_point: Any = 0,
    bias: Any = None,
    output: Stage = RAW_SUMS,
) -> Layer:
    """Reshapes and uploads a 2-D `b` once. `layer(a)` is then `matmul(a, b)` with these keywords, all copied."""
    b, c = as_operand("b", b), None if c is None else as_operand("c", c)
    options = check_layer_options(b, Options(alpha, beta, c, a_zero_point, b_zero_point, bias, output))
    device = _shared_device(b=b, c=c)
    k, n = b.shape
    device.limits.check_fits("b", b.shape, panel_bytes(k, n, b.dtype))
    if options.beta:
        options = options._replace(c=to_device(device, "c", c))
    return Layer(device.upload(to_panels(np.asarray(b))), Spec(b.shape, b.dtype.newbyteorder("=")), options)
