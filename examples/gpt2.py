"""Continue a text with a GPT-2 that is plain NumPy, and then compiled: python examples/gpt2.py PROMPT"""

import argparse
import math
import time
from collections.abc import Callable

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import CompiledTokenizer, Tokenizer

import fastnorm as fn

REPOSITORY, LAYERS, HEADS = "distilbert/distilgpt2", 6, 12
Array = np.ndarray


class GPT2:
    def __init__(self) -> None:
        stored = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
        self.weights = {key.removeprefix("transformer."): array for key, array in stored.items()}

    def norm(self, x: Array, name: str) -> Array:
        normalized = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return normalized * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def linear(self, x: Array, name: str) -> Array:
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def attention(self, x: Array, name: str) -> Array:
        q, k, v = self.linear(x, f"{name}.c_attn").reshape(len(x), 3, HEADS, -1).transpose(1, 2, 0, 3)
        scores = q @ k.mT / math.sqrt(q.shape[-1]) + np.triu(np.full((len(x), len(x)), -1e9, np.float32), 1)
        powers = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = powers / powers.sum(-1, keepdims=True) @ v
        return self.linear(mixed.transpose(1, 0, 2).reshape(x.shape), f"{name}.c_proj")

    def feed_forward(self, x: Array, name: str) -> Array:
        x = self.linear(x, f"{name}.c_fc")
        gelu = 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
        return self.linear(gelu, f"{name}.c_proj")

    def embed(self, tokens: Array) -> Array:
        return self.weights["wte.weight"][tokens] + self.weights["wpe.weight"][: len(tokens)]

    def logits(self, x: Array, position: Array) -> Array:
        """For the token after `position`."""
        for layer in (f"h.{number}" for number in range(LAYERS)):
            x = x + self.attention(self.norm(x, f"{layer}.ln_1"), f"{layer}.attn")
            x = x + self.feed_forward(self.norm(x, f"{layer}.ln_2"), f"{layer}.mlp")
        return self.norm(x, "ln_f")[position] @ self.weights["wte.weight"].T


def generate(
    model: GPT2, logits: Callable[[Array, Array], Array], prompt: list[int], count: int
) -> list[int]:
    # No token sees later ones, so padding changes nothing, and one plan serves every step.
    tokens = np.array(prompt + [0] * count)
    for position in range(len(prompt), len(tokens)):
        tokens[position] = logits(model.embed(tokens), np.array(position - 1)).argmax()
    return tokens.tolist()


def load_tokenizer() -> CompiledTokenizer:
    return Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    arguments, tokenizer = parser.parse_args(), load_tokenizer()
    prompt, model = tokenizer.encode(arguments.prompt).ids, GPT2()
    if not 0 < len(prompt) <= 1000:
        parser.error(f"the prompt must have 1 to 1000 tokens, not {len(prompt)}")
    compiled, example = fn.compile(model.logits), (model.embed(np.array(prompt + [0] * 16)), np.array(0))
    steps = [line.split()[0] for line in compiled.explain(*example).splitlines()]
    found = sum(step.endswith("layer_norm") for step in steps)
    print(f"{found} layer norms found, in a plan of {len(steps)} steps")
    for name, logits in (("NumPy", model.logits), ("compiled", compiled)):
        logits(*example)
        start = time.perf_counter()
        text = tokenizer.decode(generate(model, logits, prompt, 16))
        print(f"{name}, {time.perf_counter() - start:.2f} s: {text!r}")


if __name__ == "__main__":
    main()
