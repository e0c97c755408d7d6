"""The GPU's front end: `matmul`, `prepare` and `explain`. A call like an earlier one reuses that one's program."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from lowp._spec.problem import Spec
from lowp._spec.stages import RAW_SUMS, Stage
from lowp.gpu._arguments import Operand, Options, as_operand, check_arguments, check_layer_options, snapshot
from lowp.gpu._array import DeviceArray, to_device
from lowp.gpu._choice import current_device
from lowp.gpu._device import Device, DeviceBuffer
from lowp.gpu._plan import DeviceProgram, Plan, as_signed, make_program

_MOST_PROGRAMS = 256  # for `matmul`, and for each layer
_programs: dict[Hashable, DeviceProgram] = {}


def _remember(programs: dict[Hashable, DeviceProgram], key: Hashable, program: DeviceProgram) -> None:
    if len(programs) >= _MOST_PROGRAMS:
        programs.clear()
    programs[key] = program


def _spec(x: Operand | Spec) -> Spec:
    return Spec(x.shape, x.dtype.newbyteorder("="))


def _shared_device(**operands: object) -> Device:
    """The device that some operands are on already, or else the current one."""
    devices = {name: x._buffer.device for name, x in operands.items() if isinstance(x, DeviceArray | Layer)}
    if len(set(devices.values())) > 1:
        places = ", ".join(f"{name} is on {device.adapter}" for name, device in devices.items())
        raise ValueError(f"operands must share a device, but {places}; move one with lowp.gpu.array(np.asarray(x))")
    return next(iter(devices.values())) if devices else current_device()


def _run(program: DeviceProgram, a: DeviceBuffer, b: DeviceBuffer, c: DeviceBuffer | None) -> DeviceArray:
    return DeviceArray(a.device.call(program.run, a, b, c), program.plan.shape, program.plan.dtype)


def _to_host(result: DeviceArray) -> Any:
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
    The result is a `DeviceArray` if `a`, `b` or `c` is on the GPU, and otherwise a NumPy array.
    """
    a = as_operand("a", a)
    b = as_operand("b", b)
    c = None if c is None else as_operand("c", c)
    options = Options(alpha, beta, c, a_zero_point, b_zero_point, bias, output)
    device = _shared_device(a=a, b=b, c=c)
    values = snapshot(options)
    key = device, a.shape, a.dtype, b.shape, b.dtype, values
    program = _programs.get(key)
    if program is None:
        problem = check_arguments(a, b, options)
        program = make_program(device, _spec(a), _spec(b), problem)
        if values is not None:
            _remember(_programs, key, program)
    c_buffer = to_device(device, "c", c)._buffer if program.reads_c else None
    result = _run(program, to_device(device, "a", a)._buffer, to_device(device, "b", b)._buffer, c_buffer)
    return result if DeviceArray in (type(a), type(b), type(c)) else _to_host(result)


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
    a = _describe("a", a)
    b = _describe("b", b)
    c = None if c is None else _describe("c", c)
    problem = check_arguments(a, b, Options(alpha, beta, c, a_zero_point, b_zero_point, bias, output))
    return make_program(_shared_device(a=a, b=b, c=c), _spec(a), _spec(b), problem).plan


def _describe(name: str, value: Any) -> Operand | Spec:
    return value if isinstance(value, Spec) else as_operand(name, value)


class Layer:
    """A matrix kept on the GPU in the layout that the kernels read fastest, from `prepare`. It is immutable."""

    def __init__(self, buffer: DeviceBuffer, b: Spec, options: Options, column_sums: np.ndarray | None = None) -> None:
        self._buffer = buffer
        self._b = b
        self._options = options
        self._column_sums = column_sums
        self._c = options.c._buffer if isinstance(options.c, DeviceArray) else None
        self._programs: dict[Hashable, DeviceProgram] = {}

    @property
    def nbytes(self) -> int:
        """The GPU memory that holds this layer's `b` and `c`."""
        return self._buffer.size + (self._c.size if self._c else 0)

    def __call__(self, a: Any) -> Any:
        """The product of `a` and this layer: a `DeviceArray` if `a` is on the GPU, and otherwise a NumPy array."""
        a, device = as_operand("a", a), self._buffer.device
        key = a.shape, a.dtype
        program = self._programs.get(key)
        if program is None:
            problem = check_arguments(a, self._b, self._options)
            program = make_program(device, _spec(a), self._b, problem, prepared=True, column_sums=self._column_sums)
            _remember(self._programs, key, program)
        if not isinstance(a, DeviceArray):
            return _to_host(_run(program, device.upload(a), self._buffer, self._c))
        if a._buffer.device is not device:
            _shared_device(a=a, layer=self)  # raises
        return _run(program, a._buffer, self._buffer, self._c)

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
    device.check_fits("b", b.shape, b.nbytes)
    if options.beta:
        # A copy even of a device array, whose memory another library may share and change.
        options = options._replace(c=to_device(device, "c", np.asarray(c)))
    values, column_sums = np.asarray(b), None
    if values.dtype.kind != "f":
        values = as_signed(values)
        column_sums = values.sum(0, np.int64)
    arranged = device.arrange(values)
    device.check_fits("b", b.shape, arranged.nbytes)
    return Layer(device.upload(arranged), _spec(b), options, column_sums)
