"""Whole models in ONNX Runtime's own operators: what its optimizer saves, and a decoder with a cache."""

from unittest import mock

import numpy as np
import onnx
import onnxruntime
import torch
from arrays import assert_within, normal
from onnx_files import model_of
from onnx_peers import checked_against_runtime, export
from plans import steps
from torch import nn

import fastnorm as fn
from fastnorm.graph.plan import Plan

HEADS, SHARED, SIZE, WIDTH, WORDS, LAYERS = 6, 2, 16, 96, 50, 2
CACHES = [f"{kind}{layer}" for layer in range(LAYERS) for kind in "kv"]


def test_what_the_optimizer_saves(tmp_path):
    torch.manual_seed(0)
    network = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.ReLU6(), nn.Conv2d(8, 8, 1), nn.SiLU(), nn.Flatten(2), nn.Linear(64, 32)),
        nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True),
        *(nn.Flatten(), nn.Linear(256, 9), nn.LeakyReLU()),
    )
    options, x = onnxruntime.SessionOptions(), normal((2, 3, 10, 10))
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = saved = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(export(network, x, tmp_path / "plain.onnx", opset_version=14), options)
    operators = {node.op_type for node in onnx.load(saved).graph.node}
    assert operators >= {"FusedConv", "FusedGemm", "Gelu", "QuickGelu"}
    assert "attention" in steps(checked_against_runtime(saved, {"x": x}))


def decoder():
    """Llama's layers, as ONNX Runtime's model builder writes them."""
    random, angles = np.random.default_rng(0), np.outer(np.arange(64), 0.5 ** np.arange(SIZE // 2))
    shapes = {"words": (WORDS, WIDTH), "head": (WIDTH, WORDS)}
    body = """
        counts = ReduceSum<keepdims=0>(mask, ones) last64 = Sub(counts, ones) last = Cast<to=6>(last64)
        shape = Shape(mask) total64 = Gather(shape, one) total = Cast<to=6>(total64)
        sum0 = Gather(words, ids) x0 = SimplifiedLayerNormalization(sum0, gain)"""
    for n in range(LAYERS):
        shapes |= {f"{name}{n}": (WIDTH, WIDTH) for name in ("out", "gate", "up", "down")}
        shapes[f"qkv{n}"] = WIDTH, (HEADS + 2 * SHARED) * SIZE
        body += f"""
            p{n} = MatMul(x{n}, qkv{n})
            a{n}, new_k{n}, new_v{n} = com.microsoft.GroupQueryAttention
                <num_heads={HEADS}, kv_num_heads={SHARED}, do_rotary=1>
                (p{n}, , , k{n}, v{n}, last, total, cos, sin)
            o{n} = MatMul(a{n}, out{n})
            h{n}, , , half{n} = com.microsoft.SkipSimplifiedLayerNormalization(sum{n}, o{n}, gain)
            g{n} = MatMul(h{n}, gate{n}) u{n} = MatMul(h{n}, up{n})
            s{n} = com.microsoft.QuickGelu<alpha=1.0>(g{n})
            m{n} = Mul(s{n}, u{n}) d{n} = MatMul(m{n}, down{n})
            x{n + 1}, , , sum{n + 1} = com.microsoft.SkipSimplifiedLayerNormalization(half{n}, d{n}, gain)"""
    floats = {name: random.normal(0, 0.2, shape) for name, shape in shapes.items()}
    floats |= {"cos": np.cos(angles), "sin": np.sin(angles), "gain": random.uniform(0.5, 1, WIDTH)}
    pasts = ", ".join(f"float[batch, {SHARED}, past, {SIZE}] {name}" for name in CACHES)
    presents = ", ".join(f"float[] new_{name}" for name in CACHES)
    return model_of(
        f"(int64[batch, tokens] ids, int64[batch, all] mask, {pasts}) => (float[] logits, {presents})",
        f"{body} logits = MatMul(x{LAYERS}, head)",
        **{name: array.astype(np.float32) for name, array in floats.items()},
        ones=np.int64([1]),
        one=np.int64(1),
    ).SerializeToString()


def test_a_decoder_generates_with_one_plan_for_prompts_and_tokens():
    ours, theirs = fn.onnx.InferenceSession(decoder()), onnxruntime.InferenceSession(decoder())
    with mock.patch("fastnorm.onnx.execution.stages.Plan", wraps=Plan) as prepared:
        for prompt in (5, 9):
            ids = np.arange(2 * prompt).reshape(2, prompt)
            caches = [np.zeros((2, SHARED, 0, SIZE), np.float32)] * len(CACHES)
            for length in range(prompt, prompt + 20):
                feed = {"ids": ids, "mask": np.ones((2, length), np.int64), **dict(zip(CACHES, caches))}
                logits, *caches = results = ours.run(None, feed)
                for found, expected in zip(results, theirs.run(None, feed), strict=True):
                    assert_within(found, expected, 1e-4 * (1 + np.abs(expected)))
                ids = logits[:, -1:].argmax(-1)
    assert prepared.call_count == 1
    text = ours.explain(feed)
    assert steps(text).count("attention") == LAYERS and "in NumPy" not in text
    assert sum(step.endswith("rms_norm") for step in steps(text)) == 2 * LAYERS + 1
