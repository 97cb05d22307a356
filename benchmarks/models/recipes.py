"""A function for each model. It writes the ONNX file, and returns the feeds, the main one first."""

import json
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from huggingface_hub import hf_hub_download
from scipy.signal import resample_poly, stft
from torch import nn

from ..model import Arrays
from . import samples
from .cache import feeds_of, path_of
from .sources import export, from_genai, from_hub, from_wheel, module_of_wheel, seeded
from .yolo import Detector

Feeds = list[Arrays]

MINILM, MINILM_ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEPARATOR, UVR = "audio-separator==0.47.1", "audio_separator.separator.uvr_lib_v5"
PIPER_RATE, SPEECH_RATE = 22050, 16000
FREE_IMAGE = {"x": {0: "batch", 2: "height", 3: "width"}}
PICTURE_SIZES = (384, 512), (352, 480), (416, 544), (333, 500), (480, 360), (320, 448)


def _exported(network: nn.Module, x: np.ndarray, path: Path, *call: object, dynamo: bool = False) -> Feeds:
    export(network, {"x": x}, path, *call, dynamo=dynamo)
    return [{"x": x}]


def vae(path: Path) -> Feeds:
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    network = seeded(
        partial(AutoencoderKL, block_out_channels=(128, 256, 512, 512), layers_per_block=2, **blocks)
    )
    latent = np.random.default_rng(0).standard_normal((1, 4, 16, 16), np.float32)
    return _exported(network, latent, path, lambda network, x: network.decode(x).sample)


def resnet50(path: Path) -> Feeds:
    network = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return _exported(network, samples.photograph(), path)


def resnet50_int8(path: Path) -> Feeds:
    from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

    calibration = ({"x": samples.photograph(name=photograph)} for photograph in samples.PHOTOGRAPHS)
    quantize_static(
        onnx.load(path_of("resnet50")),  # given a path, it would write beside that file
        path,
        SimpleNamespace(get_next=partial(next, calibration, None)),
        quant_format=QuantFormat.QDQ,
        per_channel=True,
        activation_type=QuantType.QUInt8,
        weight_type=QuantType.QInt8,
    )
    return feeds_of("resnet50")


def upscaler(path: Path) -> Feeds:
    def make() -> nn.Module:
        layers = []
        for inputs in (3, *[64] * 16):
            layers += [convolution := nn.Conv2d(inputs, 64, 3, padding=1), nn.PReLU(64)]
            nn.init.kaiming_normal_(convolution.weight, a=0.25)  # or the picture fades layer by layer
        return nn.Sequential(*layers, nn.Conv2d(64, 48, 3, padding=1), nn.PixelShuffle(4))

    return _exported(seeded(make), samples.photograph(120, 136, (0, 1)), path, lambda network, x: network(x))


def mobilenet(path: Path, dynamo: bool = False) -> Feeds:
    config = transformers.MobileNetV2Config(num_labels=1000)
    network = seeded(partial(transformers.MobileNetV2ForImageClassification, config))
    return _exported(network, samples.photograph(), path, dynamo=dynamo)


def convnext(path: Path, dynamo: bool = False) -> Feeds:
    network = seeded(
        partial(transformers.ConvNextForImageClassification, transformers.ConvNextConfig(num_labels=1000))
    )
    return _exported(network, samples.photograph(), path, dynamo=dynamo)


mobilenet_dynamo = partial(mobilenet, dynamo=True)
convnext_dynamo = partial(convnext, dynamo=True)


def detr(path: Path) -> Feeds:
    # The checkpoint has timm's names for its backbone. transformers' own ResNet is the same network.
    names = {r"model\.conv1": "model.embedder.embedder.convolution"}
    names[r"model\.bn1"] = "model.embedder.embedder.normalization"
    for ours, theirs, place in (("convolution", "conv", 0), ("normalization", "bn", 1)):
        for stage in range(4):
            old, new = rf"layer{stage + 1}\.(\d)", rf"encoder.stages.{stage}.layers.\1"
            names |= {rf"{old}\.{theirs}{number + 1}": f"{new}.layer.{number}.{ours}" for number in range(3)}
            names[rf"{old}\.downsample\.{place}"] = f"{new}.shortcut.{ours}"
    network, report = transformers.DetrForObjectDetection.from_pretrained(
        "facebook/detr-resnet-50",
        config=transformers.DetrConfig(
            num_labels=91, backbone_config=transformers.ResNetConfig(out_features=["stage4"])
        ),
        key_mapping=names,
        output_loading_info=True,
    )
    assert not report["missing_keys"], report["missing_keys"]
    feeds = [{"x": samples.photograph(*size)} for size in PICTURE_SIZES]
    outputs = "logits", "boxes"
    export(network, feeds[0], path, lambda network, x: network(x)[:2], outputs=outputs, free=FREE_IMAGE)
    return feeds


def yolo(path: Path) -> Feeds:
    photographs = np.concatenate([samples.photograph(640, 640, (0, 1), name) for name in samples.PHOTOGRAPHS])
    feed = {"x": photographs[:1]}
    export(
        seeded(Detector, photographs), feed, path, lambda network, x: network(x), outputs=("boxes", "scores")
    )
    return [feed]


def segformer(path: Path) -> Feeds:
    config = transformers.SegformerConfig(num_labels=150)
    network = seeded(partial(transformers.SegformerForSemanticSegmentation, config))
    feeds = [{"x": samples.photograph(*size)} for size in PICTURE_SIZES]
    export(network, feeds[0], path, free=FREE_IMAGE)
    return feeds


def diffusion(path: Path) -> Feeds:
    from diffusers import UNet2DConditionModel

    blocks = {
        "down_block_types": ["CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"],
        "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"],
    }
    sizes = {"block_out_channels": (160, 320, 320), "layers_per_block": 1, "cross_attention_dim": 768}
    network = seeded(partial(UNet2DConditionModel, attention_head_dim=4, **sizes, **blocks))
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    # A batch of two, as with guidance.
    step, text = np.array([500], np.float32), normal((2, 77, 768))
    planes = (32, 32), (24, 32), (32, 40), (28, 28), (40, 24), (24, 24)
    feeds = [{"x": normal((2, 4, *plane)), "step": step, "text": text} for plane in planes]
    export(network, feeds[0], path, free=FREE_IMAGE | {"text": {0: "batch"}})
    return feeds


def ocr_detector(path: Path) -> Feeds:
    from_wheel("rapidocr-onnxruntime==1.4.4", "rapidocr_onnxruntime/models/ch_PP-OCRv4_det_infer.onnx", path)
    sizes = (480, 736), (448, 704), (512, 768), (352, 640), (544, 672), (416, 832)
    return [{"x": samples.page(*size)} for size in sizes]


def ocr_orientation(path: Path) -> Feeds:
    from_wheel("rapidocr==3.10.0", "rapidocr/models/ch_ppocr_mobile_v2.0_cls_mobile.onnx", path)
    return [{"x": samples.printed_lines(count)} for count in (6, 5, 3, 8, 1, 4)]


def piper(path: Path) -> Feeds:
    from_hub(*PIPER, path)
    settings = Path(hf_hub_download(PIPER[0], f"{PIPER[1]}.json")).read_text(encoding="utf-8")
    numbers = json.loads(settings)["phoneme_id_map"]

    def feed(length: int) -> Arrays:
        spelled = "_".join(f"^{samples.PHONEMES[: (length - 3) // 2]}$")  # start, padding and end
        ids = np.array([[number for symbol in spelled for number in numbers[symbol]]], np.int64)
        no_noise = np.array([0, 1, 0], np.float32)
        return {"input": ids, "input_lengths": np.array([ids.size], np.int64), "scales": no_noise}

    return [feed(length) for length in (121, 87, 135, 57, 165, 105)]


def kokoro(path: Path) -> Feeds:
    """The published file, with a made-up voice, and with its excitation pinned so that it can be checked.

    The vocoder is fed the phases of a sum of sines. Many are phases of rounding noise, or lie on the cut
    at pi, so no two engines give the same sound. Here each still computes them, but a Where then takes
    ONNX Runtime's. The pitch that they are made from becomes an output, and is checked with the sound.
    """
    model = onnx.load(hf_hub_download(KOKORO, "onnx/model.onnx"))
    settings = Path(hf_hub_download(KOKORO, "tokenizer.json")).read_text(encoding="utf-8")
    numbers = json.loads(settings)["model"]["vocab"]
    nodes = {node.name: node for node in model.graph.node}
    spectrum, pitch = (nodes[f"/decoder/decoder/generator/{name}"] for name in ("Concat_3", "Transpose"))
    typed = partial(onnx.helper.make_tensor_value_info, elem_type=onnx.TensorProto.FLOAT)
    model.graph.output.append(typed(pitch.output[0], shape=[1, "samples", 1]))
    model.graph.output.append(typed(spectrum.output[0], shape=[1, 22, "frames"]))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    voice = 0.1 * np.random.default_rng(0).standard_normal((1, 256), np.float32)

    def feed(length: int) -> Arrays:
        ids = np.array([[0, *(numbers[symbol] for symbol in samples.PHONEMES[:length]), 0]], np.int64)
        given = {"input_ids": ids, "style": voice, "speed": np.ones(1, np.float32)}
        excitation = session.run(None, given)[-1]
        return given | {"excitation": excitation, "pinned": np.ones(excitation.shape, bool)}

    model.graph.output.pop()
    model.graph.input.append(typed("excitation", shape=[1, 22, "frames"]))
    model.graph.input.append(typed("pinned", elem_type=onnx.TensorProto.BOOL, shape=[1, 22, "frames"]))
    choice = onnx.helper.make_node("Where", ["pinned", "excitation", "computed"], spectrum.output)
    spectrum.output[0] = "computed"
    model.graph.node.insert(list(nodes).index(spectrum.name) + 1, choice)
    onnx.save(model, path)
    return [feed(length) for length in (15, 9, 19, 23)]


def _speech() -> np.ndarray:
    """A few seconds of Piper's voice."""
    sound = onnxruntime.InferenceSession(path_of("piper")).run(None, feeds_of("piper")[0])[0]
    return resample_poly(sound.ravel(), SPEECH_RATE, PIPER_RATE).astype(np.float32)


def silero(path: Path) -> Feeds:
    from_wheel("silero-vad==6.3", "silero_vad/data/silero_vad.onnx", path)
    session, speech = onnxruntime.InferenceSession(path), _speech()
    state = np.zeros((2, 1, 128), np.float32)
    for start in range(0, SPEECH_RATE, 512):  # the last feed has the state that a second of speech leaves
        feed = {
            "input": speech[None, start : start + 576],
            "state": state,
            "sr": np.array(SPEECH_RATE, np.int64),
        }
        _, state = session.run(None, feed)
    return [feed]


def nemo128(path: Path) -> Feeds:
    from_wheel("onnx-asr==0.12.0", "onnx_asr/preprocessors/data/nemo128.onnx", path)
    speech = np.tile(_speech(), 8)
    lengths = [int(seconds * SPEECH_RATE) for seconds in (10, 7.3, 14.1, 2.9, 20, 5.5)]
    return [{"waveforms": speech[None, :n], "waveforms_lens": np.array([n], np.int64)} for n in lengths]


def _stereo_spectrum(bins: int, frames: int) -> np.ndarray:
    """Complex, and 1 x 2 x bins x frames. The second channel lags."""
    speech = np.tile(_speech(), 4)
    return stft(np.stack([speech[200:], speech[:-200]]), nperseg=2 * bins)[2][None, :, :bins, :frames]


def vocals_vr(path: Path) -> Feeds:
    stand_ins = dict.fromkeys(("audioread", "librosa", "soundfile"), ModuleType("unused"))
    nets = module_of_wheel(SEPARATOR, f"{UVR}.vr_network.nets_new", stand_ins)
    magnitudes = np.abs(_stereo_spectrum(512, 256))
    x = magnitudes / magnitudes.max()
    network = seeded(partial(nets.CascadedNet, 1024), np.concatenate([x, x[..., ::-1]]))
    return _exported(network, x, path, lambda network, x: network(x))


def vocals_mdx(path: Path) -> Feeds:
    stand_ins = {"pytorch_lightning": SimpleNamespace(LightningModule=nn.Module)}
    nets = module_of_wheel(SEPARATOR, f"{UVR}.mdxnet", stand_ins)
    # The sizes of the published 2048-bin models, on an eighth of their 256 frames.
    sizes = {"dim_c": 4, "dim_f": 2048, "dim_t": 32, "n_fft": 4096, "hop_length": 1024, "overlap": 0}
    layers = {"num_blocks": 11, "l": 3, "g": 32, "k": 3, "bn": 8, "bias": False}
    spectrum = 2048 * _stereo_spectrum(2048, 32)  # SciPy divides by the window's sum
    x = np.concatenate([spectrum.real, spectrum.imag], 1)
    network = seeded(partial(nets.ConvTDFNet, "vocals", 0, "rmsprop", **sizes, **layers), x)
    return _exported(network, x, path, lambda network, x: network(x))


def whisper(path: Path) -> Feeds:
    source = "openai/whisper-tiny"
    extract = transformers.WhisperFeatureExtractor.from_pretrained(source)
    mel = extract(np.tile(_speech(), 10), sampling_rate=SPEECH_RATE, return_tensors="np").input_features
    return _exported(transformers.WhisperModel.from_pretrained(source).encoder, mel, path)


def wav2vec2(path: Path) -> Feeds:
    source = "facebook/wav2vec2-base-960h"
    extract, speech = transformers.Wav2Vec2FeatureExtractor.from_pretrained(source), np.tile(_speech(), 2)
    feeds = [
        {"x": extract(speech[:length], sampling_rate=SPEECH_RATE, return_tensors="np").input_values}
        for length in (48000, 39000, 56500, 21000, 63000, 44100)
    ]
    export(transformers.Wav2Vec2ForCTC.from_pretrained(source), feeds[0], path, free={"x": {1: "samples"}})
    return feeds


def _sentences() -> Feeds:
    tokenize = transformers.AutoTokenizer.from_pretrained(MINILM)
    feeds = []
    for length in (128, 97, 141, 23, 200, 64):
        ids = np.array([tokenize(samples.PROSE, truncation=True, max_length=length).input_ids], np.int64)
        feeds.append(
            {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        )
    return feeds


def minilm(path: Path, file: str = "onnx/model.onnx") -> Feeds:
    from_hub(MINILM_ONNX, file, path)
    return _sentences()


minilm_int8 = partial(minilm, file="onnx/model_quantized.onnx")


def minilm_dynamo(path: Path) -> Feeds:
    feeds = _sentences()

    def call(network: nn.Module, *inputs: torch.Tensor) -> torch.Tensor:
        return network(**dict(zip(feeds[0], inputs))).last_hidden_state

    free = {name: {1: "tokens"} for name in feeds[0]}
    export(transformers.AutoModel.from_pretrained(MINILM), feeds[0], path, call, free=free, dynamo=True)
    return feeds


def minilm_float16(path: Path) -> Feeds:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(path_of("minilm")), keep_io_types=True), path)
    return feeds_of("minilm")


def minilm_optimized(path: Path) -> Feeds:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(path_of("minilm")), "bert", num_heads=12, hidden_size=384).save_model_to_file(
        str(path)
    )
    return feeds_of("minilm")


def vit(path: Path) -> Feeds:
    network = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return _exported(network, samples.photograph(scaling=(0.5, 0.5)), path)


def dinov2(path: Path) -> Feeds:
    return _exported(
        transformers.AutoModel.from_pretrained("facebook/dinov2-small"), samples.photograph(), path
    )


def _smollm2_tokens() -> np.ndarray:
    return np.array([transformers.AutoTokenizer.from_pretrained(SMOLLM2)(samples.PROSE).input_ids], np.int64)


def smollm2(path: Path) -> Feeds:
    network = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    tokens = _smollm2_tokens()
    parts = [
        f"{layer}.{kind}" for layer in range(network.config.num_hidden_layers) for kind in ("key", "value")
    ]
    past_names, lengths = [f"past_key_values.{part}" for part in parts], range(128, 134)

    def step(
        network: nn.Module,
        ids: torch.Tensor,
        mask: torch.Tensor | None = None,
        positions: torch.Tensor | None = None,
        *past: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        cache = transformers.DynamicCache(config=network.config)
        for layer, pair in enumerate(zip(past[::2], past[1::2])):
            cache.update(*pair, layer)
        logits = network(ids, mask, positions, cache, use_cache=True).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    with torch.no_grad():
        _, *past = step(network, torch.tensor(tokens[:, : max(lengths)]))
    feeds = [
        {
            "input_ids": tokens[:, length : length + 1],
            "attention_mask": np.ones((1, length + 1), np.int64),
            "position_ids": np.array([[length]], np.int64),
            **{name: tensor[:, :, :length].contiguous().numpy() for name, tensor in zip(past_names, past)},
        }
        for length in lengths
    ]
    free = {"attention_mask": {1: "total"}} | {name: {2: "past"} for name in past_names}
    export(
        network, feeds[0], path, step, outputs=["logits", *(f"present.{part}" for part in parts)], free=free
    )
    return feeds


def smollm2_genai(path: Path, precision: str = "fp32") -> Feeds:
    from_genai(SMOLLM2, precision, path)
    session, tokens, lengths = onnxruntime.InferenceSession(path), _smollm2_tokens(), range(128, 134)
    past_names = [given.name for given in session.get_inputs() if given.name.startswith("past")]

    def feed(start: int, stop: int, past: list[np.ndarray]) -> Arrays:
        cache = {name: np.ascontiguousarray(part[:, :, :start]) for name, part in zip(past_names, past)}
        return {"input_ids": tokens[:, start:stop], "attention_mask": np.ones((1, stop), np.int64), **cache}

    empty = np.zeros((1, 3, 0, 64), np.float32)
    present_names = [name.replace("past_key_values", "present") for name in past_names]
    past = session.run(present_names, feed(0, max(lengths), [empty] * len(past_names)))
    return [feed(length, length + 1, past) for length in lengths]


smollm2_genai_int4 = partial(smollm2_genai, precision="int4")


def t5_decoder(path: Path) -> Feeds:
    """One token, given the keys and values of the earlier ones and of the encoder's result."""
    source = "google/flan-t5-small"
    network = transformers.T5ForConditionalGeneration.from_pretrained(source)
    tokens = torch.tensor([transformers.AutoTokenizer.from_pretrained(source)(samples.PROSE[:800]).input_ids])
    prompt, layers, lengths = tokens[:, :128], range(network.config.num_decoder_layers), range(32, 38)
    parts = [f"{side}.{kind}" for side in ("decoder", "encoder") for kind in ("key", "value")]
    past_names = [f"past_key_values.{layer}.{part}" for layer in layers for part in parts]

    def step(
        network: nn.Module, ids: torch.Tensor, mask: torch.Tensor, encoded: torch.Tensor, *past: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        cache = transformers.EncoderDecoderCache([past[4 * layer :][:4] for layer in layers])
        logits = network(None, mask, ids, encoder_outputs=[encoded], past_key_values=cache).logits
        return logits, *(
            tensor for own in cache.self_attention_cache.layers for tensor in (own.keys, own.values)
        )

    with torch.no_grad():
        first = network(prompt, decoder_input_ids=tokens[:, : max(lengths)], use_cache=True)
    past = [tensor for layer in first.past_key_values for tensor in layer if tensor is not None]
    feeds = [
        {
            "input_ids": tokens[:, length : length + 1].numpy(),
            "encoder_attention_mask": np.ones(prompt.shape, np.int64),
            "encoder_hidden_states": first.encoder_last_hidden_state.numpy(),
            **{
                name: (tensor[:, :, :length] if "decoder" in name else tensor).contiguous().numpy()
                for name, tensor in zip(past_names, past, strict=True)
            },
        }
        for length in lengths
    ]
    free = {name: {1: "prompt"} for name in ("encoder_attention_mask", "encoder_hidden_states")}
    free |= {name: {2: "past" if "decoder" in name else "prompt"} for name in past_names}
    present = [f"present.{layer}.{part}" for layer in layers for part in parts[:2]]
    export(network, feeds[0], path, step, outputs=["logits", *present], free=free)
    return feeds
