"""Race whole quantized models against ONNX Runtime, LiteRT and OpenVINO, as `lowp bench MODEL` does.

    python benchmarks/models.py [--threads N] [--load] [mobilenet_v2.tflite ...]

It needs `pip install '.[dev]' openvino`. The first run downloads Xenova/all-MiniLM-L6-v2 (23 MB, and 90 MB in
floats) and microsoft/resnet-50 (102 MB) from Hugging Face, and quantizes the floats with onnxruntime's own tools.
"""

import argparse
import logging
import tempfile
import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from huggingface_hub import hf_hub_download
from platformdirs import user_cache_path

from lowp._bench.models import Case
from lowp._cli import bench_models, bench_options

IMAGE_SIZE = 224
TOKEN_COUNTS = (16, 128)


def image(seed: int) -> dict[str, np.ndarray]:
    """Patches of colour at several sizes, with about the spread of a normalized photograph."""
    random, pixels = np.random.default_rng(seed), np.zeros((1, 3, IMAGE_SIZE, IMAGE_SIZE))
    for side in (1, 4, 16, 32):
        pixels += random.normal(0, 0.5, (1, 3, IMAGE_SIZE // side, IMAGE_SIZE // side)).repeat(side, 2).repeat(side, 3)
    return {"pixel_values": pixels.astype(np.float32)}


def tokens(count: int, seed: int) -> dict[str, np.ndarray]:
    ids = np.random.default_rng(seed).integers(2000, 9000, (1, count))  # the commonest whole words
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def export_resnet50(path: Path) -> None:
    import torch
    import transformers

    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50", return_dict=False)
    example = torch.from_numpy(image(0)["pixel_values"])
    names = {
        "input_names": ["pixel_values"],
        "output_names": ["logits"],
        "dynamic_axes": {"pixel_values": {0: "batch", 2: "height", 3: "width"}},
    }
    with warnings.catch_warnings(action="ignore"):  # about tracing, and this exporter's age
        torch.onnx.export(model.eval(), (example,), path, opset_version=17, dynamo=False, **names)


def quantize(floats: Path, result: Path) -> None:
    """In QDQ form, with uint8 activations, and int8 weights with a scale per channel."""
    from onnxruntime.quantization import QuantFormat, QuantType, quant_pre_process, quantize_static

    logging.disable(logging.WARNING)  # a line for each tensor
    quant_pre_process(floats, result, skip_symbolic_shape=True)
    calibration = SimpleNamespace(get_next=partial(next, iter([image(0)]), None))
    quantize_static(result, result, calibration, QuantFormat.QDQ, per_channel=True, activation_type=QuantType.QUInt8)


def resnet50() -> list[Case]:
    path = user_cache_path("lowp-benchmarks", ensure_exists=True) / "resnet50-qdq-any-size.onnx"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            floats, draft = Path(folder, "float.onnx"), Path(folder, path.name)
            export_resnet50(floats)
            quantize(floats, draft)
            draft.replace(path)
    return [Case("resnet50-qdq", path, image)]


def minilm() -> list[Case]:
    path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))
    return [Case(f"minilm-{count}", path, partial(tokens, count)) for count in TOKEN_COUNTS]


def minilm_4bit() -> list[Case]:
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    path = user_cache_path("lowp-benchmarks", ensure_exists=True) / "minilm-4bit.onnx"
    if not path.exists():
        logging.disable(logging.WARNING)
        floats = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
        # Level 4 has onnxruntime round activations to 8 bits per block, as lowp does, and is its fastest.
        quantizer = MatMulNBitsQuantizer(floats, block_size=32, is_symmetric=True, accuracy_level=4)
        quantizer.process()
        draft = path.with_suffix(".draft.onnx")
        onnx.save(quantizer.model.model, draft)
        draft.replace(path)
    return [Case(f"{path.stem}-{count}", path, partial(tokens, count)) for count in TOKEN_COUNTS]


def main() -> None:
    published = {"resnet50": resnet50, "minilm": minilm, "minilm-4bit": minilm_4bit}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", metavar="MODEL", help="more .tflite or .onnx files, run on random inputs")
    parser.add_argument("--skip", action="append", default=[], choices=published, help="leave out a published model")
    bench_options.add_arguments(parser, ",".join(bench_models.PEERS))
    args = parser.parse_args()
    given = [case._replace(name=case.path.stem) for case in bench_models.cases(args.files)]
    cases = [case for name, fetch in published.items() if name not in args.skip for case in fetch()] + given
    if not cases:
        parser.error("--skip leaves no model; name a file")
    bench_models.run(cases, args)


if __name__ == "__main__":
    main()
