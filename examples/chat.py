"""Stream the answer of a 4-bit SmolLM2 that runs on lowp.

    pip install '.[examples]' onnxruntime-genai onnx-ir torch transformers
    python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -p int4 -e cpu -o smollm2 \\
        --extra_options hf_token=false
    python examples/chat.py smollm2/model.onnx "Why is the sky blue?"

The second command downloads the model (270 MB) from Hugging Face, and writes it in ONNX with its tokenizer. Other
exports work too, if they take their cache as `past_key_values.*` and return it as `present.*`.
"""

import argparse
import itertools
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import lowp.onnx

END_OF_TURN = "<|im_end|>"
TEMPLATE = f"<|im_start|>user\n{{question}}{END_OF_TURN}\n<|im_start|>assistant\n"
PAST, PRESENT = "past_key_values", "present"


def empty_cache(session: lowp.onnx.Session, head_size: int) -> dict[str, np.ndarray]:
    """Keys and values for no tokens. Each is (batch, heads, tokens, head size)."""
    ports = [port for port in session.get_inputs() if port.name.startswith(PAST)]
    return {port.name: np.zeros((1, port.shape[1], 0, head_size), np.float32) for port in ports}


def generate(session: lowp.onnx.Session, prompt: list[int], head_size: int) -> Iterator[int]:
    """The likeliest next token, for ever. The first run takes the whole prompt, and each later run one token."""
    cache, new, seen = empty_cache(session, head_size), prompt, 0
    wanted = ["logits", *(name.replace(PAST, PRESENT) for name in cache)]
    takes_positions = any(port.name == "position_ids" for port in session.get_inputs())
    while True:
        total = seen + len(new)
        feeds = {"input_ids": np.array([new], np.int64), "attention_mask": np.ones((1, total), np.int64), **cache}
        if takes_positions:
            feeds["position_ids"] = np.arange(seen, total, dtype=np.int64)[None]
        logits, *present = session.run(wanted, feeds)
        cache = dict(zip(cache, present, strict=True))
        new, seen = [int(logits[0, -1].argmax())], total
        yield new[0]


def main() -> None:
    parser = argparse.ArgumentParser(description="Print a language model's answer as it is written.")
    parser.add_argument("model", type=Path, help="an .onnx file")
    parser.add_argument("question")
    parser.add_argument("--tokenizer", type=Path, help="default: tokenizer.json beside the model")
    parser.add_argument("--max-tokens", type=int, default=200, help="default: %(default)s")
    parser.add_argument(
        "--head-size", type=int, default=64, help="head_size in genai_config.json; default: %(default)s"
    )
    args = parser.parse_args()
    tokenizer_path = args.tokenizer or args.model.with_name("tokenizer.json")
    for path in args.model, tokenizer_path:
        if not path.is_file():
            parser.error(f"{path} is not a file; the top of this script says how to make a model and its tokenizer")
    if args.max_tokens < 1:
        parser.error(f"--max-tokens must be at least 1, not {args.max_tokens}")

    session, tokenizer = lowp.onnx.Session(args.model), Tokenizer.from_file(str(tokenizer_path))
    prompt = tokenizer.encode(TEMPLATE.format(question=args.question)).ids
    decoder, times = DecodeStream(skip_special_tokens=True), []
    for token in itertools.islice(generate(session, prompt, args.head_size), args.max_tokens):
        times.append(time.perf_counter())
        if token == tokenizer.token_to_id(END_OF_TURN):
            break
        print(decoder.step(tokenizer, token) or "", end="", flush=True)  # a token may be only part of a character
    print()
    if len(times) > 1:
        print(f"{(len(times) - 1) / (times[-1] - times[0]):.0f} tokens a second, after the first", file=sys.stderr)


if __name__ == "__main__":
    main()
