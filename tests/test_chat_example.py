"""examples/chat.py, on a tiny decoder of onnxruntime-genai's operators, against onnxruntime."""

import itertools
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_models.building import codes, parsed, runtime, scales

from lowp.onnx import Session
from lowp.onnx._program import OnnxProgram

tokenizers = pytest.importorskip("tokenizers")

SCRIPT = str(Path(__file__).parents[1] / "examples" / "chat.py")
EXAMPLE = runpy.run_path(SCRIPT)
WORDS = [f"w{number}" for number in range(48)]
DECODER = """g (int64[B, L] input_ids, int64[B, T] attention_mask,
        float[B, 1, P, D] "past_key_values.0.key", float[B, 1, P, D] "past_key_values.0.value")
        => (logits, "present.0.key", "present.0.value") {
    lengths = ReduceSum<keepdims = 0>(attention_mask, one)
    last64 = Sub(lengths, one)
    last = Cast<to = 6>(last64)
    total64 = Shape<start = 1>(attention_mask)
    total = Cast<to = 6>(total64)
    x = com.microsoft.GatherBlockQuantized<block_size = 32>(table, input_ids, table_scales)
    packed = com.microsoft.MatMulNBits<K = 32, N = 64, bits = 4, block_size = 32, accuracy_level = 4>(x, w, w_scales)
    y, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention
        <num_heads = 2, kv_num_heads = 1, do_rotary = 1>
        (packed, "", "", "past_key_values.0.key", "past_key_values.0.value", last, total, cosines, sines)
    logits = MatMul(y, head)
}"""


@pytest.fixture(scope="module")
def decoder():
    rng, angles = np.random.default_rng(0), np.outer(range(64), 0.5 ** np.arange(8)).astype(np.float32)
    constants = {
        "one": np.int64([1]),
        "table": codes(rng, (48, 16), np.uint8),
        "table_scales": scales(rng, (48, 1), 0.2),
        "w": codes(rng, (64, 1, 16), np.uint8),
        "w_scales": scales(rng, (64, 1), 0.05),
        "head": rng.normal(size=(32, 48)).astype(np.float32),
    }
    return parsed(DECODER, cosines=np.cos(angles), sines=np.sin(angles), **constants)


def generated(session, prompt, count):
    return list(itertools.islice(EXAMPLE["generate"](session, prompt, 16), count))


def test_the_tokens_are_onnxruntimes_from_one_translation(decoder, no_stored_plans, monkeypatch):
    translations, translate = [], OnnxProgram.translate
    monkeypatch.setattr(OnnxProgram, "translate", lambda *args: translations.append(args) or translate(*args))
    tokens = generated(Session(decoder), [5, 9, 2], 12)
    assert tokens == generated(runtime(decoder), [5, 9, 2], 12)
    assert len(set(tokens)) > 3
    assert len(translations) == 1


def test_the_script_prints_the_answer(decoder, tmp_path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    onnx.save(decoder, tmp_path / "a model.onnx")
    command = [sys.executable, SCRIPT, tmp_path / "a model.onnx", "w7 w3", "--max-tokens", "6", "--head-size", "16"]
    refused = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "tokenizer.json is not a file" in refused.stderr

    tokenizer.save(str(tmp_path / "tokenizer.json"))
    prompt = tokenizer.encode(EXAMPLE["TEMPLATE"].format(question="w7 w3")).ids
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.split() == [WORDS[token] for token in generated(runtime(decoder), prompt, 6)]
