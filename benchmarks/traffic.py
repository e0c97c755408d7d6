"""Race whole models on traffic as a server sees it, where sizes seldom repeat.

    python benchmarks/traffic.py [--threads N] [--load] [--steadiness]

It needs `pip install '.[dev]' onnxruntime-genai`. The first run downloads Xenova/all-MiniLM-L6-v2, microsoft/resnet-50
and HuggingFaceTB/SmolLM2-135M-Instruct from Hugging Face, and quantizes the last two with onnxruntime's own tools.
"""

import argparse
import importlib.util
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import models
import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from platformdirs import user_cache_path

import lowp.onnx
from lowp._bench.footprint import resident_bytes
from lowp._bench.models import Case, requests
from lowp._bench.runtimes import Feeds, Run
from lowp._cli import bench_models, bench_options

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 32  # in each round, after a prompt that is longer than all of the last round
MEMORY_SIZES, MEMORY_TOKENS = 1000, 2000


def sentence(seed: int) -> Feeds:
    return models.tokens(int(np.random.default_rng(seed).integers(4, 129)), seed)


def picture(seed: int) -> Feeds:
    height, width = np.random.default_rng(seed).integers(160, 289, 2)
    tiled = np.tile(models.image(seed)["pixel_values"], (2, 2))
    return {"pixel_values": tiled[..., :height, :width].copy()}


def language_model() -> Path:
    """With 4-bit weights, as onnxruntime-genai's builder writes it for CPUs."""
    path = user_cache_path("lowp-benchmarks", ensure_exists=True) / "smollm2-4bit.onnx"
    if not path.exists():
        builder = Path(importlib.util.find_spec("onnxruntime_genai").origin).parent / "models" / "builder.py"
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            source, draft = Path(folder, "source"), Path(folder, path.name)
            source.mkdir()
            for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
                shutil.copy(hf_hub_download(LANGUAGE_MODEL, name), source)
            options = ["-p", "int4", "-e", "cpu", "-c", folder, "--extra_options", "hf_token=false"]
            subprocess.run([sys.executable, builder, "-i", source, "-o", folder, *options], check=True, stdout=2)
            onnx.save(onnx.load(Path(folder, "model.onnx")), draft)
            draft.replace(path)
    return path


class Writer:
    """Feeds a language model fixed tokens, so that every runtime sees the same text."""

    def __init__(self, path: Path) -> None:
        inputs = lowp.onnx.Session(path).get_inputs()
        shapes = {port.name: (1, port.shape[1], 0, 64) for port in inputs if port.name.startswith("past")}
        self._empty = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}

    def prompt(self, seed: int, length: int = 8) -> Feeds:
        ids = np.random.default_rng(seed).integers(200, 2000, (1, length))
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), **self._empty}

    def write(self, run: Run, prompt_length: int, new_tokens: int) -> int:
        """Gives the count of calls, of which the prompt is one."""
        _, *present = run(self.prompt(0, prompt_length))
        for length in range(prompt_length + 1, prompt_length + 1 + new_tokens):
            step = {"input_ids": np.array([[200 + length % 1800]]), "attention_mask": np.ones((1, length), np.int64)}
            _, *present = run(step | dict(zip(self._empty, present, strict=True)))
        return 1 + new_tokens

    def stream(self, turn: int) -> Callable[[Run], int]:
        return partial(self.write, prompt_length=8 + turn * (NEW_TOKENS + 1), new_tokens=NEW_TOKENS)


def changing(name: str, path: Path, feeds: Callable[[int], Feeds]) -> Case:
    return Case(name, path, feeds, partial(requests, feeds))


def generating() -> Case:
    writer = Writer(path := language_model())
    return Case("smollm2-4bit", path, writer.prompt, writer.stream)


def steadiness(case: Case, rounds: int) -> None:
    """lowp alone: what a size that it has not met costs, and how its memory grows."""
    run, ratios = partial(lowp.onnx.Session(case.path).run, None), []

    def seconds(feeds: Feeds) -> float:
        start = time.perf_counter()
        run(feeds)
        return time.perf_counter() - start

    generates = "past_key_values.0.key" in case.feeds(0)
    case.stream(0)(run)
    for seed in range(100, 100 + 16 * rounds):
        feeds = case.feeds(seed) if not generates else case.feeds(seed, 1 + seed % 97)
        ratios.append(seconds(feeds) / seconds(feeds))
    resident = []
    for half in range(2):
        if generates:
            case.stream(0)(run, prompt_length=8, new_tokens=MEMORY_TOKENS // 2)
        else:
            for seed in range(half * MEMORY_SIZES // 2, (half + 1) * MEMORY_SIZES // 2):
                run(case.feeds(seed))
        resident.append(resident_bytes("VmRSS") / 2**20)
    print(f"{case.name}: a new size takes {median(ratios):.2f} of its time when repeated;", end=" ")
    print(f"{resident[0]:.0f} MiB halfway through a long stream, and {resident[1]:.0f} at its end")


def main() -> None:
    published = {
        "minilm": lambda: changing("minilm", models.minilm()[0].path, sentence),
        "resnet50": lambda: changing("resnet50", models.resnet50()[0].path, picture),
        "smollm2": generating,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--skip", action="append", default=[], choices=published, help="leave out a model")
    parser.add_argument(
        "--steadiness", action="store_true", help=f"in place of the race, on Linux: {steadiness.__doc__}"
    )
    bench_options.add_arguments(parser, ",".join(bench_models.PEERS))
    args = parser.parse_args()
    cases = [fetch() for name, fetch in published.items() if name not in args.skip]
    if not cases:
        parser.error("--skip leaves no model")
    if not args.steadiness:
        return bench_models.run(cases, args)
    lowp.set_num_threads(bench_options.threads(args))
    for case in cases:
        steadiness(case, bench_options.rounds(args))
    return None


if __name__ == "__main__":
    main()
