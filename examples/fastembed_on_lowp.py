"""Run fastembed, a library written for onnxruntime, on lowp, and rank some passages for a question.

    python examples/fastembed_on_lowp.py "What is he eating?" "A man has soup." "The sky is blue."

It needs `pip install '.[examples]'`. The first run downloads the model (23 MB) from Hugging Face.
"""

import argparse
from pathlib import Path
from unittest.mock import patch

import numpy as np
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
from huggingface_hub import hf_hub_download

import lowp.onnx

REPOSITORY, MODEL_FILE = "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"
TOKENIZER_FILES = ("config.json", "special_tokens_map.json", "tokenizer.json", "tokenizer_config.json")

TextEmbedding.add_custom_model(
    REPOSITORY, PoolingType.MEAN, normalization=True, sources=ModelSource(hf=REPOSITORY), dim=384, model_file=MODEL_FILE
)


def on_onnxruntime() -> TextEmbedding:
    paths = [hf_hub_download(REPOSITORY, name) for name in (*TOKENIZER_FILES, MODEL_FILE)]
    return TextEmbedding(REPOSITORY, specific_model_path=str(Path(paths[0]).parent))


def on_lowp() -> TextEmbedding:
    """Your own script changes its import line. A library's cannot, so one name is replaced while it loads."""
    with patch("onnxruntime.InferenceSession", lowp.onnx.InferenceSession):
        return on_onnxruntime()


def main() -> None:
    parser = argparse.ArgumentParser(description="Print each passage's cosine with the question, the best first.")
    parser.add_argument("question")
    parser.add_argument("passages", nargs="+", metavar="PASSAGE")
    arguments = parser.parse_args()
    question, *passages = on_lowp().embed([arguments.question, *arguments.passages])
    for cosine, passage in sorted(zip(np.array(passages) @ question, arguments.passages, strict=True), reverse=True):
        print(f"{cosine:6.3f}  {passage}")


if __name__ == "__main__":
    main()
