"""A model's file as each runtime runs it at its best.

Nothing is imported until it is used, lowp included, so that footprint.py can weigh one runtime alone.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Feeds = Mapping[str, np.ndarray]
Run = Callable[[Feeds], Sequence[Any]]  # gives all of the outputs, in the file's order
Load = Callable[[Feeds, int], Run]  # for a first call like this, on this many threads


def _lowp(path: Path) -> Load:
    import lowp
    from lowp._model_files import READERS

    reader = import_module(READERS[path.suffix.lower()])

    def load(example: Feeds, threads: int) -> Run:
        lowp.set_num_threads(threads)
        return partial(reader.Session(path).run, None)

    return load


def _onnxruntime(path: Path, is_reference: bool = False) -> Load:
    import onnxruntime

    onnxruntime.disable_telemetry_events()

    def load(example: Feeds, threads: int) -> Run:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        if is_reference:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        return partial(onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run, None)

    return load


def _litert(path: Path, is_reference: bool = False) -> Load:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    def load(example: Feeds, threads: int) -> Run:
        resolver = OpResolverType.BUILTIN_REF if is_reference else OpResolverType.AUTO
        model = Interpreter(str(path), num_threads=threads, experimental_op_resolver_type=resolver)
        inputs = {port["name"]: port["index"] for port in model.get_input_details()}
        outputs = [port["index"] for port in model.get_output_details()]

        def resize(feeds: Feeds) -> None:
            for name, value in feeds.items():
                model.resize_tensor_input(inputs[name], value.shape)
            model.allocate_tensors()

        resize(example)

        def run(feeds: Feeds) -> list[np.ndarray]:
            try:
                for name, value in feeds.items():
                    model.set_tensor(inputs[name], value)
            except ValueError:  # comparing the shapes first would slow LiteRT where they repeat
                resize(feeds)
                for name, value in feeds.items():
                    model.set_tensor(inputs[name], value)
            model.invoke()
            return [*map(model.get_tensor, outputs)]

        return run

    return load


def _openvino(path: Path) -> Load:
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # or the import reports itself to Intel
    openvino = import_module("openvino")

    def load(example: Feeds, threads: int) -> Run:
        settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
        request = openvino.Core().compile_model(str(path), "CPU", settings).create_infer_request()
        return lambda feeds: request.infer(feeds, share_inputs=True).to_tuple()

    return load


class Runtime(NamedTuple):
    loader: Callable[[Path], Load]  # it does the imports, which are no part of loading
    package: str
    suffixes: tuple[str, ...]


RUNTIMES = {
    "lowp": Runtime(_lowp, "lowp", (".onnx", ".tflite")),
    "onnxruntime": Runtime(_onnxruntime, "onnxruntime", (".onnx",)),
    "litert": Runtime(_litert, "ai-edge-litert", (".tflite",)),
    "openvino": Runtime(_openvino, "openvino", (".onnx", ".tflite")),
}
# What each format's results are held to.
REFERENCES = {
    ".onnx": RUNTIMES["onnxruntime"]._replace(loader=partial(_onnxruntime, is_reference=True)),
    ".tflite": RUNTIMES["litert"]._replace(loader=partial(_litert, is_reference=True)),
}
