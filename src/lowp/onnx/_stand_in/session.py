"""`InferenceSession`."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lowp._cpu.models import MAX_THREADS
from lowp._graph.session import Port
from lowp._spec.checks import INT32, check_integer
from lowp.onnx._reading import ModelSource
from lowp.onnx._session import Session
from lowp.onnx._stand_in.binding import IOBinding, OrtValue
from lowp.onnx._stand_in.options import CPU, SessionOptions

_FILES_NOT_WRITTEN = {
    "enable_profiling": "session.explain(feeds) times each step",
    "optimized_model_filepath": "lowp keeps its plans in its own cache",
}


class ModelMetadata(NamedTuple):
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession(Session):
    """A `Session` with onnxruntime's arguments and methods. Options may be onnxruntime's own, or lowp's.

    Of `others`, `bits` is a `Session`'s, and the rest change nothing.
    """

    _options: Any = None  # a pickle keeps only their count of threads

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **others: Any,
    ) -> None:
        self._options = options = SessionOptions() if sess_options is None else sess_options
        if not hasattr(options, "intra_op_num_threads"):
            raise TypeError(f"sess_options must be a SessionOptions or None, not {options!r}; pass providers by name")
        threads = check_integer("intra_op_num_threads", options.intra_op_num_threads, (0, INT32[1]))
        _check_providers(providers)
        for name, instead in _FILES_NOT_WRITTEN.items():
            if getattr(options, name, None):
                warnings.warn(f"{name} writes no file here; {instead}", stacklevel=2)
        if warning := self._load(path_or_bytes, others.get("bits"), min(threads, MAX_THREADS) or None).warning:
            warnings.warn(warning, stacklevel=2)

    def run(  # type: ignore[override]
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """A feed may also be an `OrtValue`, or a list, which takes its input's dtype."""
        if run_options is not None and run_options.terminate:
            raise RuntimeError("the run did not start, as run_options.terminate is set")
        if isinstance(input_feed, Mapping):
            input_feed = {
                name: value if type(value) is np.ndarray else self._as_feed(name, value)
                for name, value in input_feed.items()
            }
        return super().run(output_names, input_feed)

    def _as_feed(self, name: str, value: Any) -> Any:
        if hasattr(value, "is_tensor"):  # either library's OrtValue
            return value.numpy()
        dtype = self._ports[name].dtype if name in self._ports else None
        return np.array(value, dtype) if dtype is not None and isinstance(value, list | tuple) else value

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Another thread calls `callback(results, user_data, error)`, where `error` is a message or is empty."""
        run = partial(self.run, output_names, dict(input_feed), run_options)

        def work() -> None:
            try:
                results, message = run(), ""
            except Exception as error:
                results, message = [], f"{type(error).__name__}: {error}"
            callback(results, user_data, message)

        threading.Thread(target=work).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        iobinding._run(partial(self.run, run_options=run_options))

    def get_inputs(self) -> list[Port]:
        return list(map(_with_a_shape, super().get_inputs()))

    def get_outputs(self) -> list[Port]:
        return list(map(_with_a_shape, super().get_outputs()))

    def get_overridable_initializers(self) -> list[Port]:
        return [_with_a_shape(port) for name, port in self._ports.items() if name in self._optional]

    def get_modelmeta(self) -> ModelMetadata:
        model = self._contents.model
        return ModelMetadata(
            producer_name=model.producer_name,
            graph_name=model.graph.name,
            graph_description=model.graph.doc_string,
            domain=model.domain,
            description=model.doc_string,
            version=model.model_version if model.HasField("model_version") else 2**63 - 1,
            custom_metadata_map={entry.key: entry.value for entry in model.metadata_props},
        )

    def get_session_options(self) -> Any:
        return self._options or SessionOptions(intra_op_num_threads=self._threads or 0)

    def get_providers(self) -> list[str]:
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}}

    def set_providers(self, providers: Sequence[Any] | None = None, provider_options: Any = None) -> None:
        _check_providers(providers)

    def disable_fallback(self) -> None:
        """There is one provider, and so none to fall back on."""

    def enable_fallback(self) -> None:
        """There is one provider, and so none to fall back on."""

    def end_profiling(self) -> str:
        """The name of no file, as from onnxruntime when it has not profiled."""
        return ""


def _with_a_shape(port: Port) -> Port:
    """onnxruntime gives no axes where the rank is unknown."""
    return port._replace(shape=list(port.shape or ()))


def _check_providers(providers: Any) -> None:
    """Each is a name, or a name and its options."""
    if isinstance(providers, str):
        raise TypeError(f"providers must be a list of names, such as [{CPU!r}], not the string {providers!r}")
    names = [provider if isinstance(provider, str) else provider[0] for provider in providers or ()]
    if lacking := [name for name in names if name != CPU]:
        warnings.warn(f"lowp lacks the providers {lacking}, so the model runs on the CPU", stacklevel=3)
