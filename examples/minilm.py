"""Embed sentences with a published int8 model running on lowp, and print how similar they are.

    python examples/minilm.py "A man is eating food." "Someone has a meal." "The sky is blue."

It needs `pip install '.[examples]'`. The first run downloads the model (23 MB) from Hugging Face.
"""

import argparse
import itertools

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import lowp.onnx

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256


def model_path() -> str:
    return hf_hub_download(REPOSITORY, "onnx/model_quantized.onnx")


def tokenize(sentences: list[str]) -> dict[str, np.ndarray]:
    """The model's inputs, padded to the longest sentence."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_truncation(MAX_TOKENS)
    tokenizer.enable_padding()
    encodings = tokenizer.encode_batch(sentences)
    return {
        "input_ids": np.array([encoding.ids for encoding in encodings], np.int64),
        "attention_mask": np.array([encoding.attention_mask for encoding in encodings], np.int64),
        "token_type_ids": np.array([encoding.type_ids for encoding in encodings], np.int64),
    }


def embed(session: lowp.onnx.Session, feeds: dict[str, np.ndarray]) -> np.ndarray:
    """One unit vector a sentence: the direction of the mean of its tokens."""
    (tokens,) = session.run(["last_hidden_state"], feeds)
    sums = (tokens * feeds["attention_mask"][..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Print the cosine similarity of each pair of sentences.")
    parser.add_argument("sentences", nargs="+", metavar="SENTENCE")
    sentences = parser.parse_args().sentences
    if len(sentences) < 2:
        parser.error("give at least two sentences, each in quotes")
    session = lowp.onnx.Session(model_path())
    embeddings = embed(session, tokenize(sentences))
    print(f"{REPOSITORY}: {len(session.lowp_nodes)} matrix products ran on lowp")
    for i, j in itertools.combinations(range(len(sentences)), 2):
        print(f"{embeddings[i] @ embeddings[j]:6.3f}  {sentences[i]!r}  {sentences[j]!r}")


if __name__ == "__main__":
    main()
