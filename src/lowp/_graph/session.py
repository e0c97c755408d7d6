"""What the sessions of all file formats share: their public methods, and the checks of names and feeds."""

from __future__ import annotations

import difflib
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lowp._cpu import models as cpu
from lowp._float_mode import in_default_float_mode
from lowp._graph.model import Step
from lowp._graph.runner import Request, Runner
from lowp._spec.checks import as_array, check_integer, printable

_TYPE_NAMES = {"float32": "float", "float64": "double", "object": "string"}


class Port(NamedTuple):
    """An input or output of a model, with onnxruntime's fields."""

    name: str
    shape: list[int | str | None] | None  # a size that may vary is a name or None
    type: str  # such as "tensor(int8)"
    dtype: np.dtype | None  # None for what is not a tensor
    scale: float | list[float] | None = None  # None unless the port holds codes; a list if each channel has its own
    zero_point: int | list[int] | None = None

    @classmethod
    def of(cls, name: str, shape: Sequence[int | str | None] | None, dtype: np.dtype) -> Port:
        type_name = _TYPE_NAMES.get(dtype.name, dtype.name)
        return cls(name, None if shape is None else list(shape), f"tensor({type_name})", dtype)

    def coded(self, scale: Any, zero_point: Any) -> Port:
        return self._replace(scale=np.squeeze(scale).tolist(), zero_point=np.squeeze(zero_point).tolist())


class Explanation(list[Step]):
    """The steps of one run. It prints as a table."""

    def __str__(self) -> str:
        rows = [("ms", "native", "kernel", "operators")]
        for step in self:
            operators = ", ".join(printable(f"{source.kind} {source.name}") for source in step.operators)
            rows.append((f"{1000 * step.seconds:.4f}", "yes" if step.native else "no", step.kernel, operators))
        width = max(len(row[2]) for row in rows)
        lines = [f"{ms:>9}  {native:6}  {kernel:{width}}  {names}".rstrip() for ms, native, kernel, names in rows]
        total = sum(step.seconds for step in self)
        native_steps = sum(step.native for step in self)
        return "\n".join([*lines, f"{1000 * total:9.4f}  in all; {native_steps} of {len(self)} steps are native"])

    __repr__ = __str__


class Outline(NamedTuple):
    """What a session says of its model. It is plain data, so the kernel cache keeps it."""

    inputs: Sequence[Port]
    outputs: Sequence[Port]
    names: Collection[str]  # all the tensors that can be asked for
    lowp_nodes: Sequence[str]
    optional: Sequence[Port] = ()  # inputs that have defaults, and are not listed
    warning: str | None = None

    @classmethod
    @in_default_float_mode
    def cached(cls, digest: str, make: Callable[[], Outline]) -> Outline:
        journal = cpu.Journal(("outline", digest))
        for known in journal.read():
            return known
        journal.append(outline := make())
        return outline


def team_of(threads: Any) -> cpu.Team | None:
    """The team that a session's `threads` argument asks for, or None for the default."""
    return None if threads is None else cpu.Team(0, check_integer("threads", threads, (1, cpu.MAX_THREADS)))


class BaseSession:
    def __init__(self, outline: Outline, runner: Runner) -> None:
        self._inputs, self._outputs = tuple(outline.inputs), tuple(outline.outputs)
        self._ports = {port.name: port for port in (*outline.inputs, *outline.optional)}
        self._optional = frozenset(port.name for port in outline.optional)
        self._output_names = tuple(port.name for port in outline.outputs)
        self._names = outline.names
        self._lowp_nodes = tuple(outline.lowp_nodes)
        self._runner = runner
        self._fixed: Mapping[str, Any] = {}  # inputs that have only one legal value, which the session fills in
        # From the last run that was one native call: its `names`, that call, and what turns its faults into errors.
        # The call declines feeds unlike those that were checked then. This is a bare tuple, as it is on the fast path.
        self._shortcut: tuple[list[str] | None, Callable[[Any], Any], Callable[[bytes], Exception]] | None = None

    def reset(self) -> None:
        """Gives a stateful model's variables their first values again."""
        self._runner.state.clear()

    @property
    def lowp_nodes(self) -> list[str]:
        """The products and convolutions that run on lowp. A node without a name goes by that of its output."""
        return list(self._lowp_nodes)

    def get_inputs(self) -> list[Port]:
        """The inputs, each with a `name`, a `shape` and a `type`, and for codes a `scale` and a `zero_point`."""
        return list(map(_private_copy, self._inputs))

    def get_outputs(self) -> list[Port]:
        """The outputs, with the same fields as the inputs."""
        return list(map(_private_copy, self._outputs))

    def run(
        self,
        names: Sequence[str] | None = None,
        feeds: Mapping[str, Any] | None = None,
        *,
        output_names: Sequence[str] | None = None,
        input_feed: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """The tensors called `names`, inner ones too, or for None the model's outputs.

        `output_names` and `input_feed` are onnxruntime's words for the same two arguments.
        """
        if output_names is not None:
            names = _only("names", names, "output_names", output_names)
        if input_feed is not None:
            feeds = _only("feeds", feeds, "input_feed", input_feed)
        shortcut = self._shortcut
        if shortcut and (names is shortcut[0] or (type(names) is list and names == shortcut[0])):
            results = shortcut[1](feeds)
            if type(results) is list:
                return results
            if results is not None:
                raise shortcut[2](results)
        request, checked = self._request(names, feeds)
        results = self._runner.run(request, checked)
        if (whole := self._runner.whole) and whole.request == request:
            self._shortcut = None if names is None else list(request.wanted), whole.call, whole.bound.error
        return results

    def explain(self, feeds: Mapping[str, Any]) -> Explanation:
        """Runs the model, and gives each step's operators, kernel and time, and whether it is native."""
        steps = Explanation()
        self._runner.run(*self._request(None, feeds), steps)
        return steps

    def _request(self, names: Any, feeds: Any) -> tuple[Request, dict[str, Any]]:
        """The request, and the checked feeds. Only a format knows which feeds are needed, so some may be missing."""
        wanted = self._output_names if names is None else self._check_names(names)
        checked = self._check_feeds(feeds)
        return Request(wanted, self._optional.intersection(checked)), checked

    def _check_names(self, names: Any) -> tuple[str, ...]:
        outputs = list(self._output_names)
        if isinstance(names, str | Mapping) or not np.iterable(names):
            raise TypeError(f"names must be None or a list such as {outputs}, not a {type(names).__name__}")
        wanted = tuple(names)
        for name in wanted:
            if not isinstance(name, str):
                raise TypeError(f"names must hold strings, such as {outputs[0]!r}, not {name!r}")
            if name not in self._names:
                similar = difflib.get_close_matches(name, self._names) or outputs
                raise ValueError(f"names has {name!r}, which is not a tensor of the model; it has {similar}")
        return wanted or self._output_names

    def _check_feeds(self, feeds: Any) -> dict[str, Any]:
        if type(feeds) is not dict and not isinstance(feeds, Mapping):
            raise TypeError(f"feeds must be a dict with the keys {self._input_names()}, not {reprlib.repr(feeds)}")
        checked = {}
        for name, value in feeds.items():
            if name not in self._ports:
                needed = self._input_names()
                raise ValueError(f"feeds has {name!r}, which is not an input of the model; it needs {needed}")
            checked[name] = _check_feed(self._ports[name], value)
            if name in self._fixed and (found := checked.pop(name).tolist()) != (shape := self._fixed[name]):
                raise ValueError(
                    f"feeds[{name!r}] must be the output shape that the file declares, {shape}, not {found}"
                )
        return checked

    def _input_names(self) -> list[str]:
        return [port.name for port in self._inputs]


def require(needed: Sequence[str], feeds: Mapping[str, Any]) -> None:
    if missing := [name for name in needed if name not in feeds]:
        raise ValueError(f"feeds lacks {missing}; the model needs {list(needed)}")


def _private_copy(port: Port) -> Port:
    return Port._make(list(field) if isinstance(field, list) else field for field in port)


def _only(name: str, value: Any, alias: str, alias_value: Any) -> Any:
    if value is not None:
        raise TypeError(f"{name} and {alias} are the same argument; pass only one")
    return alias_value


def _check_feed(port: Port, value: Any) -> Any:
    dtype, shape = port.dtype, port.shape
    if dtype is None:
        return value
    array = value if type(value) is np.ndarray else as_array(f"feeds[{port.name!r}]", value)
    if array.dtype != dtype and not (dtype.kind == "O" and array.dtype.kind == "U"):
        raise TypeError(
            f"feeds[{port.name!r}] must be {dtype}, not {array.dtype}; convert it with np.asarray(..., '{dtype}')"
        )
    if shape is None or list(array.shape) == shape:
        return array
    fixed = [size if isinstance(size, int) else None for size in shape]
    if len(fixed) != array.ndim or any(size not in (None, n) for size, n in zip(fixed, array.shape, strict=True)):
        wanted = str(tuple(fixed)).replace("None", "any")
        raise ValueError(f"feeds[{port.name!r}] must have shape {wanted}, not {array.shape}")
    return array
