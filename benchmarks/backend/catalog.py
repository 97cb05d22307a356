"""The models, from transformers and diffusers. All but SmolLM2 are seeded."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple


class Model(NamedTuple):
    title: str
    make: Callable[[ModuleType], object]  # from the library's module
    inputs: dict[str, tuple[int, ...]]  # their shapes
    library: str = "transformers"
    is_loaded: bool = False  # by from_pretrained, which maps its weights from a file
    dtype: str = "float32"
    new_tokens: int = 0  # if there are any, it is called through ``generate``
    is_trained: bool = False


_IMAGE, _TEXT = {"pixel_values": (1, 3, 224, 224)}, {"input_ids": (1, 128)}
_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
_LLAMA = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 1536}


def _decoder(diffusers: ModuleType) -> object:
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    return diffusers.AutoencoderKL(block_out_channels=(128, 256, 256), **blocks).decoder


def _unet(diffusers: ModuleType) -> object:
    return diffusers.UNet2DModel(
        block_out_channels=(128, 256),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        attention_head_dim=64,
    )


MODELS = {
    "resnet50": Model(
        "ResNet-50, 224x224",
        lambda library: library.ResNetModel(library.ResNetConfig()),
        _IMAGE,
        is_loaded=True,
    ),
    "mobilenet": Model(
        "MobileNetV2, 224x224", lambda library: library.MobileNetV2Model(library.MobileNetV2Config()), _IMAGE
    ),
    "convnext": Model(
        "ConvNeXt-T, 224x224",
        lambda library: library.ConvNextModel(library.ConvNextConfig()),
        _IMAGE,
        is_loaded=True,
    ),
    "bert": Model(
        "BERT of MiniLM's size, 128 tokens",
        lambda library: library.BertModel(library.BertConfig(**_MINILM)),
        _TEXT,
        is_loaded=True,
    ),
    "llama": Model(
        "Llama, 6 layers of width 576, 128 tokens",
        lambda library: library.LlamaModel(
            library.LlamaConfig(num_hidden_layers=6, use_cache=False, **_LLAMA)
        ),
        _TEXT,
        is_loaded=True,
    ),
    "whisper": Model(
        "Whisper-tiny's encoder, 30 s",
        lambda library: library.WhisperModel(library.WhisperConfig(decoder_layers=1)).encoder,
        {"input_features": (1, 80, 3000)},
    ),
    "vae": Model("VAE decoder, to 96x96", _decoder, {"sample": (1, 4, 24, 24)}, "diffusers"),
    "unet": Model(
        "UNet2D, 32x32", _unet, {"sample": (1, 3, 32, 32), "timestep": (1,)}, "diffusers", is_loaded=True
    ),
}
_PROMPT = {"input_ids": (1, 32)}
MODELS |= {
    "bert_bfloat16": MODELS["bert"]._replace(title="BERT in bfloat16, 128 tokens", dtype="bfloat16"),
    "llama_generate": Model(
        "Llama in bfloat16, 6 layers, generating 8 tokens",
        lambda library: library.LlamaForCausalLM(library.LlamaConfig(num_hidden_layers=6, **_LLAMA)),
        _PROMPT,
        is_loaded=True,
        dtype="bfloat16",
        new_tokens=8,
    ),
    "smollm2": Model(
        "SmolLM2-135M in bfloat16, generating 32 tokens",
        lambda library: library.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"),
        _PROMPT,
        dtype="bfloat16",
        new_tokens=32,
        is_trained=True,
    ),
}
# Dynamo takes half a minute over SmolLM2, for each backend.
USUAL = [name for name, model in MODELS.items() if not model.is_trained]
