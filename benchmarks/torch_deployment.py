"""Converted PyTorch models against float32: a language model in blocks, ResNet-50, torch.compile, and memory.

Needs torch, transformers and gguf, and downloads the models from huggingface.co. Memory is measured on Linux only.
"""

from __future__ import annotations

import argparse
import copy
import json
import multiprocessing
import pydoc_data.topics
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from torch import nn

import lowp.torch
from lowp._bench.turns import best_seconds

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RESNET = "microsoft/resnet-50"
SCHEMES = {"8 bits": {}, "8 bits in blocks": {"block_size": 32}, "4 bits in blocks": {"bits": 4}}
PROMPT_TOKENS, NEW_TOKENS = 128, 16


def every_layer(name, module):
    return True


def seconds(models, job, rounds):
    for model in models.values():
        job(model)  # plans, and compiles
    return best_seconds({name: partial(job, model) for name, model in models.items()}, rounds)


def through_gguf(model, name):
    """A float model whose linear layers' weights were rounded as that GGUF type rounds them."""
    model, kind = copy.deepcopy(model), gguf.GGMLQuantizationType[name]
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            values = gguf.dequantize(gguf.quantize(layer.weight.detach().numpy(), kind), kind)
            layer.weight = nn.Parameter(torch.from_numpy(values))
    return model


def llama_cpp(args):
    sizes = ["-t", args.threads, "-p", PROMPT_TOKENS, "-n", NEW_TOKENS, "-r", args.rounds, "-ngl", 0]
    command = [args.llama_bench, "-m", args.gguf, *map(str, sizes), "-o", "json"]
    tests = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return {f"{'decode' if test['n_gen'] else 'prompt'} tokens/s": max(test["samples_ts"]) for test in tests}


def language(args):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    floats = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    texts = [" ".join(pydoc_data.topics.topics[topic].split()) for topic in ("execmodel", "exceptions")]
    ids = torch.tensor([tokenizer(text).input_ids[:256] for text in texts])
    expected = floats(ids).logits.log_softmax(-1)

    def accuracy(model):
        return {"KL": (expected.exp() * (expected - model(ids).logits.log_softmax(-1))).sum(-1).mean().item()}

    models = {"float32": floats}
    models |= {name: lowp.torch.convert(floats, filter=every_layer, **options) for name, options in SCHEMES.items()}
    greedy = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    decode = seconds(models, lambda model: model.generate(ids[:1, :1], **greedy), args.rounds)
    prompt = seconds(models, lambda model: model(ids[:1, :PROMPT_TOKENS], logits_to_keep=1), args.rounds)
    rows = {
        name: accuracy(model)
        | {"decode tokens/s": NEW_TOKENS / decode[name], "prompt tokens/s": PROMPT_TOKENS / prompt[name]}
        for name, model in models.items()
    }
    rows |= {f"{name} weights in float32": accuracy(through_gguf(floats, name)) for name in ("Q8_0", "Q4_0")}
    return rows | ({f"llama.cpp, {Path(args.gguf).name}": llama_cpp(args)} if args.gguf else {})


def image(path):
    """A photograph, normalized as for ImageNet, or else smooth noise."""
    if path is None:
        return nn.functional.interpolate(torch.randn(1, 3, 14, 14), size=224, mode="bicubic")
    import PIL.Image

    pixels = np.float32(PIL.Image.open(path).convert("RGB").resize((224, 224))) / 255
    normal = (pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return torch.from_numpy(normal).float().permute(2, 0, 1)[None].contiguous()


def vision(args):
    floats, x = transformers.AutoModelForImageClassification.from_pretrained(RESNET), image(args.image)
    models = {
        "float32": floats,
        "float32, channels_last": copy.deepcopy(floats).to(memory_format=torch.channels_last),
        "lowp": lowp.torch.convert(floats, convolutions=True),
    }
    times, expected = seconds(models, lambda model: model(x), args.rounds), floats(x).logits
    return {
        name: {"cosine": torch.cosine_similarity(model(x).logits, expected).item(), "ms": times[name] * 1e3}
        for name, model in models.items()
    }


def compiling(args):
    floats = transformers.AutoModel.from_pretrained(MINILM)
    models = {"float32": floats, "lowp": lowp.torch.convert(floats)}
    models |= {f"{name}, compiled": torch.compile(m, fullgraph=True, dynamic=False) for name, m in models.items()}
    rows = {name: {} for name in models}
    for batch, length in (1, 16), (1, 128), (32, 16):
        ids = torch.randint(floats.config.vocab_size, (batch, length))
        for name, time in seconds(models, lambda model, ids=ids: model(ids), args.rounds).items():
            rows[name][f"ms for {batch} x {length} tokens"] = time * 1e3
    return rows


def resident_bytes():
    return int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) * 1024


def growth(options):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.bfloat16)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # so that reading the mapped file does not count as growth
    lowp.torch.convert(nn.Sequential(nn.Linear(64, 64)), **options)  # nor loading LLVM
    before = resident_bytes()
    converted = lowp.torch.convert(model, **options)
    grown, codes = resident_bytes() - before, sum(buffer.nbytes for buffer in converted.buffers())
    footprint = converted.get_memory_footprint()
    return {"grown MB": grown / 1e6, "codes MB": codes / 1e6, "ratio": grown / codes, "footprint MB": footprint / 1e6}


def memory(args):
    """Of converting SmolLM2 from bfloat16, each time in a new process."""
    if sys.platform != "linux":
        return {}
    ways = {"8 bits": {}, "8 bits, in place": {"inplace": True}, "4 bits, in place": {"bits": 4, "inplace": True}}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        return dict(zip(ways, pool.map(growth, ways.values()), strict=True))


PARTS = {part.__name__: part for part in (language, vision, compiling, memory)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5, help="how many turns each variant gets")
    parser.add_argument("--image", help="a photograph for ResNet-50, in place of noise; needs Pillow")
    parser.add_argument("--llama-bench", default="llama-bench", help="llama.cpp's benchmark program")
    parser.add_argument("--gguf", help="the language model as a GGUF file, to time llama.cpp beside lowp")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    print(f"threads {args.threads}, kernel {lowp.kernels()[0]}, torch {torch.__version__}")
    for part in args.only:
        with torch.no_grad():
            rows = PARTS[part](args)
        print(f"\n{part}")
        for name, row in rows.items():
            print(f"  {name:28}", "; ".join(f"{measure} {value:.4g}" for measure, value in row.items()), flush=True)


if __name__ == "__main__":
    main()
