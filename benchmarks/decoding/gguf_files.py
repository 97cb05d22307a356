"""Writes SmolLM2 for llama.cpp, from the weights that its ONNX files were built from. It has no tokenizer."""

import ctypes
import json
from pathlib import Path

import gguf
import llama_cpp
import ml_dtypes  # noqa: F401  (it teaches NumPy bfloat16)
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _interleaved(weight: np.ndarray, heads: int) -> np.ndarray:
    """llama.cpp rotates neighbouring features, where transformers rotates the halves of a head."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def _write_halves(path: Path) -> None:
    config = json.loads(Path(hf_hub_download(SOURCE, "config.json")).read_text())
    heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["attn_q"])
    writer.add_head_count_kv(heads["attn_k"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for given, weight in load_file(hf_hub_download(SOURCE, "model.safetensors")).items():
        name = names.get_name(given, try_suffixes=(".weight",))
        if count := heads.get(name.split(".")[-2]):
            weight = _interleaved(weight, count)
        writer.add_tensor(name, weight.astype(np.float32).astype("f2" if weight.ndim == 2 else "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _quantize(source: Path, path: Path) -> None:
    options = llama_cpp.llama_model_quantize_default_params()
    # Otherwise the embeddings would get more bits than the ONNX file's have.
    options.ftype, options.pure = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0, True
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantize {source}")


def written(path: Path) -> Path:
    """The file is made on first use. Its stem is its type: "f16" or "q4_0"."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".part")
        if path.stem == "f16":
            _write_halves(unfinished)
        else:
            _quantize(written(path.with_stem("f16")), unfinished)
        unfinished.rename(path)
    return path
