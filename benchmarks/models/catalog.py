"""The list of models. `recipes` says how each one's file and inputs are made."""

from dataclasses import dataclass

CONVOLUTIONAL, MOBILE = "convolutional networks", "mobile networks and ConvNeXt"
ENCODER, DECODER, SOUND = "transformer encoders", "language decoders", "speech and sound"


@dataclass(frozen=True)
class Model:
    title: str
    family: str
    tolerance: float = 5e-4  # of each output's relative L2 error against ONNX Runtime's
    quantized: bool = False  # summarized apart from the float models
    # It magnifies rounding so much that no lower precision passes. Those cells show that, but fail no run.
    chaotic: bool = False


MODELS = {
    "vae": Model("VAE decoder (seeded)", CONVOLUTIONAL),
    "resnet50": Model("ResNet-50", CONVOLUTIONAL),
    "resnet50_int8": Model(
        "ResNet-50, int8", CONVOLUTIONAL, 0.04, quantized=True
    ),  # its distance from float32
    "upscaler": Model("upscaler (seeded)", CONVOLUTIONAL),
    "mobilenet": Model("MobileNetV2 (seeded)", MOBILE),
    "mobilenet_dynamo": Model("MobileNetV2 (seeded, dynamo)", MOBILE),
    "convnext": Model("ConvNeXt (seeded)", MOBILE),
    "convnext_dynamo": Model("ConvNeXt (seeded, dynamo)", MOBILE),
    "detr": Model("DETR", ENCODER),
    "yolo": Model("YOLO-style detector (seeded)", CONVOLUTIONAL),
    "segformer": Model("SegFormer-B0 (seeded)", ENCODER),
    "diffusion": Model("diffusion U-Net (seeded)", CONVOLUTIONAL),
    "ocr_detector": Model("OCR detector", MOBILE),
    "ocr_orientation": Model("OCR orientation", MOBILE),
    "silero": Model("Silero VAD", SOUND),
    "minilm": Model("MiniLM", ENCODER),
    "minilm_dynamo": Model("MiniLM (dynamo)", ENCODER),
    "minilm_float16": Model("MiniLM, float16", ENCODER, 5e-3),
    # Its own rounding puts it that far from float32.
    "minilm_int8": Model("MiniLM, int8", ENCODER, 0.15, quantized=True),
    "minilm_optimized": Model("MiniLM, optimized", ENCODER),
    "vit": Model("ViT", ENCODER),
    "dinov2": Model("DINOv2", ENCODER),
    "whisper": Model("Whisper's encoder", ENCODER),
    "wav2vec2": Model("wav2vec 2.0", ENCODER),
    "smollm2": Model("SmolLM2", DECODER),
    "smollm2_genai": Model("SmolLM2 (genai)", DECODER),
    # ONNX Runtime rounds each product's input to bytes, as the file allows.
    "smollm2_genai_int4": Model("SmolLM2 (genai), 4 bits", DECODER, 0.1, quantized=True),
    "t5_decoder": Model("Flan-T5's decoder", DECODER),
    "piper": Model("Piper", SOUND),
    "kokoro": Model("Kokoro (pinned excitation)", SOUND),
    "nemo128": Model("NeMo's speech front end", SOUND),
    "vocals_vr": Model("VR vocal remover (seeded)", SOUND),
    "vocals_mdx": Model("MDX vocal remover (seeded)", SOUND, chaotic=True),
}
