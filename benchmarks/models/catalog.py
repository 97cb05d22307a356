"""The list of models. `recipes` says how each one's file and inputs are made."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Model:
    title: str
    tolerance: float = 5e-4  # of each output's relative L2 error against ONNX Runtime's
    quantized: bool = False  # summarized apart from the float models


MODELS = {
    "vae": Model("VAE decoder (seeded)"),
    "resnet50": Model("ResNet-50"),
    "resnet50_int8": Model("ResNet-50, int8", 0.04, quantized=True),  # its distance from float32
    "upscaler": Model("upscaler (seeded)"),
    "mobilenet": Model("MobileNetV2 (seeded)"),
    "mobilenet_dynamo": Model("MobileNetV2 (seeded, dynamo)"),
    "convnext": Model("ConvNeXt (seeded)"),
    "convnext_dynamo": Model("ConvNeXt (seeded, dynamo)"),
    "detr": Model("DETR"),
    "yolo": Model("YOLO-style detector (seeded)"),
    "segformer": Model("SegFormer-B0 (seeded)"),
    "diffusion": Model("diffusion U-Net (seeded)"),
    "ocr_detector": Model("OCR detector"),
    "ocr_orientation": Model("OCR orientation"),
    "silero": Model("Silero VAD"),
    "minilm": Model("MiniLM"),
    "minilm_dynamo": Model("MiniLM (dynamo)"),
    "minilm_float16": Model("MiniLM, float16", 5e-3),
    "minilm_int8": Model(
        "MiniLM, int8", 0.15, quantized=True
    ),  # its own rounding puts it that far from float32
    "minilm_optimized": Model("MiniLM, optimized"),
    "vit": Model("ViT"),
    "dinov2": Model("DINOv2"),
    "whisper": Model("Whisper's encoder"),
    "wav2vec2": Model("wav2vec 2.0"),
    "smollm2": Model("SmolLM2"),
    "smollm2_genai": Model("SmolLM2 (genai)"),
    # ONNX Runtime rounds each product's input to bytes, as the file allows.
    "smollm2_genai_int4": Model("SmolLM2 (genai), 4 bits", 0.1, quantized=True),
    "t5_decoder": Model("Flan-T5's decoder"),
    "piper": Model("Piper"),
    "kokoro": Model("Kokoro (pinned excitation)"),
    "nemo128": Model("NeMo's speech front end"),
    "vocals_vr": Model("vocal remover, VR (seeded)"),
    "vocals_mdx": Model("vocal remover, MDX (seeded)"),
}
