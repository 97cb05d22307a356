"""Each application as its own docs use it. None of this knows of fastnorm.

An application imports its library, and returns a function that loads its model. That returns a function that
does one job, whose inputs differ in size with its number.
"""

import runpy
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download
from scipy.signal import resample_poly

from ..models.samples import PROSE
from ..oracle import ROOT
from .files import exported

Results = list[np.ndarray] | list[str]
Job = Callable[[int], Results]
Load = Callable[[], Job]

SENTENCES = [f"{sentence}." for sentence in PROSE.split(". ") if 40 < len(sentence) < 300]
SPOKEN = (
    "The north wind and the sun were disputing which was the stronger, when a traveler came along.",
    "They agreed that the one who first made him take his cloak off should be called the stronger.",
    "Then the north wind blew as hard as he could, but the traveler only held on to his cloak more closely.",
    "At last the sun shone out warmly, and the traveler took it off at once.",
)
_VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_SPEECH_RATE = 16000


def _passages(number: int, count: int = 96) -> list[str]:
    """Each has one to three sentences."""
    random = np.random.default_rng(number)
    return [" ".join(random.choice(SENTENCES, random.integers(1, 4))) for _ in range(count)]


def _spoken(number: int) -> str:
    return " ".join(SPOKEN[(number + step) % len(SPOKEN)] for step in range(3))


@cache
def recording(number: int) -> np.ndarray:
    """Piper's voice. It is kept in a file, so that both runtimes hear the same."""
    path = exported("whisper").with_name(f"speech{number % len(SPOKEN)}.npy")
    if not path.exists():
        sound = np.concatenate(piper()()(number))
        np.save(path, resample_poly(sound, _SPEECH_RATE, 22050).astype(np.float32))
    return np.load(path)


def piper() -> Load:
    from piper import PiperVoice, SynthesisConfig

    path, settings = (Path(hf_hub_download(_VOICE[0], _VOICE[1] + suffix)) for suffix in ("", ".json"))
    no_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)

    def load() -> Job:
        voice = PiperVoice.load(path, settings)
        return lambda number: [part.audio_float_array for part in voice.synthesize(_spoken(number), no_noise)]

    return load


def rapidocr() -> Load:
    example = runpy.run_path(str(ROOT / "examples" / "ocr.py"))
    pages = [example["drawn_page"](*size, seed) for seed, size in enumerate(example["SIZES"])]

    def load() -> Job:
        reader = example["RapidOCR"](params={"Global.log_level": "error"})
        return lambda number: list(reader(pages[number % len(pages)]).txts)

    return load


def fastembed() -> Load:
    from fastembed import TextEmbedding

    def load() -> Job:
        model = TextEmbedding(
            "sentence-transformers/all-MiniLM-L6-v2", specific_model_path=str(exported("minilm"))
        )
        return lambda number: [np.stack(list(model.embed(_passages(number), batch_size=32)))]

    return load


def onnx_asr() -> Load:
    from onnx_asr import load_model

    def load() -> Job:
        model = load_model("whisper", exported("whisper"))
        return lambda number: [model.recognize(recording(number), language="en")]

    return load


def sentence_transformers() -> Load:
    import optimum.onnxruntime  # noqa: F401 (the model would import it as it loads)
    from sentence_transformers import SentenceTransformer

    def load() -> Job:
        model = SentenceTransformer(str(exported("minilm")), backend="onnx", device="cpu")
        return lambda number: [model.encode(_passages(number))]

    return load


def optimum_features() -> Load:
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    def load() -> Job:
        tokenizer = AutoTokenizer.from_pretrained(exported("minilm"))
        model = ORTModelForFeatureExtraction.from_pretrained(exported("minilm"), use_io_binding=True)

        def features(texts: list[str]) -> np.ndarray:
            return model(**tokenizer(texts, padding=True, return_tensors="pt")).last_hidden_state.numpy()

        return lambda number: [features(_passages(8 * number + batch, 8)) for batch in range(8)]

    return load


def optimum_smollm2() -> Load:
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    def load() -> Job:
        tokenizer = AutoTokenizer.from_pretrained(exported("smollm2"))
        model = ORTModelForCausalLM.from_pretrained(exported("smollm2"))

        def continuation(number: int) -> list[str]:
            prompt = tokenizer(_passages(number, 1), return_tensors="pt")
            return tokenizer.batch_decode(model.generate(**prompt, min_new_tokens=48, max_new_tokens=48))

        return continuation

    return load


def optimum_whisper() -> Load:
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoProcessor

    def load() -> Job:
        processor = AutoProcessor.from_pretrained(exported("whisper"))
        model = ORTModelForSpeechSeq2Seq.from_pretrained(exported("whisper"))

        def transcript(number: int) -> list[str]:
            heard = processor(recording(number), sampling_rate=_SPEECH_RATE, return_tensors="pt")
            return processor.batch_decode(model.generate(**heard, language="en"))

        return transcript

    return load


class Application(NamedTuple):
    title: str
    imported: Callable[[], Load]


# Those that import PyTorch come last, since one process takes them all in turn.
APPLICATIONS = {
    function.__name__: Application(title, function)
    for function, title in (
        (piper, "piper-tts: three sentences"),
        (rapidocr, "RapidOCR: a page"),
        (fastembed, "fastembed: 96 passages"),
        (onnx_asr, "onnx-asr: Whisper tiny, three sentences"),
        (sentence_transformers, "sentence-transformers: 96 passages"),
        (optimum_features, "Optimum: features of 64 passages"),
        (optimum_smollm2, "Optimum: SmolLM2, 48 tokens"),
        (optimum_whisper, "Optimum: Whisper tiny, three sentences"),
    )
}
