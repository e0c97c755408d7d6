"""Speed and accuracy of two published models in float32 and bfloat16, through quantize_dynamic, and through lowp.

Needs torch and transformers, and downloads the models from huggingface.co.
"""

from __future__ import annotations

import argparse
import copy
import json
import warnings
from functools import partial

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

import lowp.torch
from lowp._bench.turns import best_seconds

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILGPT2 = "distilbert/distilgpt2"

WORDS = ["cat", "the", "yes", "a", "quantum", "Paris", "run", "blue", "seven", "why", "bank", "photosynthesis", "?"]
SENTENCES = [
    "The train to the coast leaves at a quarter past nine.",
    "How do I reset the password on my router?",
    "Bake the loaf until it sounds hollow when you tap it.",
    "Interest rates rose for the third month in a row.",
    "A small dog chased the ball across the wet grass.",
    "The committee postponed its vote until the new figures had been checked by an outside auditor.",
    "My order arrived late and the box was crushed.",
    "Glaciers carve valleys over many thousands of years.",
]
# Public domain: Lincoln's Gettysburg Address (1863), and the openings of Austen's Pride and Prejudice (1813),
# Melville's Moby-Dick (1851) and Carroll's Alice's Adventures in Wonderland (1865).
PASSAGES = [
    "Four score and seven years ago our fathers brought forth on this continent, a new nation, conceived in Liberty, "
    "and dedicated to the proposition that all men are created equal. Now we are engaged in a great civil war, "
    "testing whether that nation, or any nation so conceived and so dedicated, can long endure. We are met on a great "
    "battle-field of that war. We have come to dedicate a portion of that field, as a final resting place for those "
    "who here gave their lives that that nation might live. It is altogether fitting and proper that we should do "
    "this. But, in a larger sense, we can not dedicate, we can not consecrate, we can not hallow this ground. The "
    "brave men, living and dead, who struggled here, have consecrated it, far above our poor power to add or detract. "
    "The world will little note, nor long remember what we say here, but it can never forget what they did here.",
    "It is a truth universally acknowledged, that a single man in possession of a good fortune, must be in want of a "
    "wife. However little known the feelings or views of such a man may be on his first entering a neighbourhood, "
    "this truth is so well fixed in the minds of the surrounding families, that he is considered as the rightful "
    "property of some one or other of their daughters.",
    "Call me Ishmael. Some years ago, never mind how long precisely, having little or no money in my purse, and "
    "nothing particular to interest me on shore, I thought I would sail about a little and see the watery part of the "
    "world. It is a way I have of driving off the spleen and regulating the circulation. Whenever I find myself "
    "growing grim about the mouth; whenever it is a damp, drizzly November in my soul; whenever I find myself "
    "involuntarily pausing before coffin warehouses, and bringing up the rear of every funeral I meet; then, I "
    "account it high time to get to sea as soon as I can.",
    "Alice was beginning to get very tired of sitting by her sister on the bank, and of having nothing to do: once or "
    "twice she had peeped into the book her sister was reading, but it had no pictures or conversations in it, and "
    "what is the use of a book, thought Alice, without pictures or conversations? So she was considering in her own "
    "mind (as well as she could, for the hot day made her feel very sleepy and stupid), whether the pleasure of "
    "making a daisy-chain would be worth the trouble of getting up and picking the daisies, when suddenly a White "
    "Rabbit with pink eyes ran close by her.",
]


def quantize_dynamic(model):
    """torch's own conversion of the layers that lowp converts. It knows no Conv1D, so those become nn.Linear first."""
    model = copy.deepcopy(model)
    for name, module in list(model.named_modules()):
        if isinstance(module, Conv1D):
            linear = nn.Linear(module.nx, module.nf)
            linear.weight, linear.bias = nn.Parameter(module.weight.T.contiguous()), module.bias
            model.set_submodule(name, linear)
    names = {name for name, module in model.named_modules() if isinstance(module, nn.Linear)} - {"lm_head"}
    with warnings.catch_warnings(action="ignore"):  # it is deprecated
        return torch.ao.quantization.quantize_dynamic(model, names, inplace=True)


def variants(model):
    return {
        "float32": model,
        "bfloat16": copy.deepcopy(model).bfloat16(),
        "quantize_dynamic": quantize_dynamic(model),
        "lowp": lowp.torch.convert(model),
    }


def embed(model, batch):
    mask = batch["attention_mask"][..., None]
    return (model(**batch).last_hidden_state.float() * mask).sum(1) / mask.sum(1)


def cosines(model, original, tokenizer):
    """Each text's embedding against the float32 one. Texts go singly: quantize_dynamic's results depend on a batch."""
    batches = [tokenizer(text, return_tensors="pt") for text in WORDS + SENTENCES + PASSAGES]
    return torch.cat([torch.cosine_similarity(embed(model, batch), embed(original, batch)) for batch in batches])


def perplexity(model, tokenizer):
    losses = []
    for passage in PASSAGES:
        tokens = tokenizer(passage, return_tensors="pt")["input_ids"]
        logits = model(tokens).logits[0, :-1].float()
        losses.append(nn.functional.cross_entropy(logits, tokens[0, 1:], reduction="none"))
    return torch.cat(losses).mean().exp().item()


def add_timings(figures, models, jobs, rounds):
    for job, run in jobs.items():
        seconds = best_seconds({name: partial(run, model) for name, model in models.items()}, rounds)
        for name in models:
            figures[name][f"ms, {job}"] = seconds[name] * 1e3


def minilm(rounds):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    models, figures = variants(transformers.AutoModel.from_pretrained(MINILM)), {}
    for name, model in models.items():
        found = cosines(model, models["float32"], tokenizer)
        figures[name] = {
            "mean cosine": found.mean().item(),
            "lowest cosine": found.min().item(),
            "mean cosine, one word": found[: len(WORDS)].mean().item(),
        }
    texts = {"one word": WORDS[:1], "one sentence": SENTENCES[:1], "32 sentences": SENTENCES * 4, "passages": PASSAGES}
    batches = {job: tokenizer(batch, padding=True, return_tensors="pt") for job, batch in texts.items()}
    add_timings(figures, models, {job: partial(embed, batch=batch) for job, batch in batches.items()}, rounds)
    return figures


def distilgpt2(rounds):
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILGPT2)
    models = variants(transformers.AutoModelForCausalLM.from_pretrained(DISTILGPT2))
    figures = {name: {"perplexity": perplexity(model, tokenizer)} for name, model in models.items()}
    tokens = tokenizer(PASSAGES[0], return_tensors="pt")["input_ids"]
    greedy = {"do_sample": False, "min_new_tokens": 16, "max_new_tokens": 16, "pad_token_id": tokenizer.eos_token_id}
    prompt = {"input_ids": tokens[:, :8], "attention_mask": torch.ones_like(tokens[:, :8])}
    jobs = {
        "read 128 tokens": lambda model: model(tokens[:, :128], logits_to_keep=1),
        "generate 16 tokens": lambda model: model.generate(**prompt, **greedy),
    }
    add_timings(figures, models, jobs, rounds)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=7, help="how many turns each variant gets")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    with torch.inference_mode():
        results = {MINILM: minilm(args.rounds), DISTILGPT2: distilgpt2(args.rounds)}
    setup = {"threads": args.threads, "kernel": lowp.kernels()[0], "torch": torch.__version__}
    if args.json:
        print(json.dumps({**setup, "models": results}, indent=1))
        return
    print(", ".join(f"{key} {value}" for key, value in setup.items()))
    for model, figures in results.items():
        print(f"\n{model:40}", *(f"{name:>17}" for name in figures))
        for measure in figures["lowp"]:
            print(f"{measure:40}", *(f"{column[measure]:17.4f}" for column in figures.values()))


if __name__ == "__main__":
    main()
