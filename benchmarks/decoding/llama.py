"""llama.cpp, through its C interface and with its default settings."""

from pathlib import Path

import llama_cpp
import numpy as np

from .gguf_files import written

VERSION = {"llama-cpp-python": llama_cpp.__version__}
CONTEXT = 2048
_SILENT = llama_cpp.llama_log_callback(lambda *_: None)


class LlamaDecoder:
    def __init__(self, path: Path, threads: int, flashes: bool) -> None:
        llama_cpp.llama_log_set(_SILENT, None)
        llama_cpp.llama_backend_init()
        defaults = llama_cpp.llama_model_default_params()
        if not (model := llama_cpp.llama_model_load_from_file(bytes(written(path)), defaults)):
            raise RuntimeError(f"llama.cpp could not load {path}")
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = CONTEXT, threads, threads
        options.flash_attn_type = (
            llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED if flashes else llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        self._context = llama_cpp.llama_init_from_model(model, options)
        self._words = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def keep(self, count: int) -> None:
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), 0, count, -1)

    def read(self, tokens: np.ndarray) -> np.ndarray:
        given = (llama_cpp.llama_token * len(tokens))(*tokens.tolist())
        if status := llama_cpp.llama_decode(self._context, llama_cpp.llama_batch_get_one(given, len(tokens))):
            raise RuntimeError(f"llama_decode gave {status}")
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._context, -1), (self._words,))
