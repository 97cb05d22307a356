"""Read pages with RapidOCR, on ONNX Runtime and then on fastnorm: python examples/ocr.py [IMAGE ...]

Without images it draws pages of several sizes. It needs: pip install rapidocr onnxruntime
"""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps
from rapidocr import RapidOCR

SIZES = [(640, 480), (850, 1100), (1000, 700), (720, 960), (1280, 720), (500, 800), (900, 900), (1100, 600)]
WORDS = """the invoice for your order was sent on Monday and payment is due within 30 days of delivery please
    keep this page with number 4821 as proof total amount 175 euros including tax thank you""".split()


def drawn_page(width: int, height: int, seed: int) -> Image.Image:
    random, page = np.random.default_rng(seed), Image.new("RGB", (width, height), "white")
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(size := int(random.integers(20, 32)))
    for top in range(size, height - 2 * size, 2 * size):
        words, room = list(random.choice(WORDS, 30)), random.uniform(0.4, 0.9) * width
        while font.getlength(" ".join(words)) > room:
            words.pop()
        draw.text((size, top), " ".join(words), "black", font)
    return page


def reader() -> RapidOCR:
    ocr = RapidOCR(params={"Global.log_level": "error"})
    ocr(drawn_page(400, 500, seed=100))  # RapidOCR may load on first use, and fastnorm prepares then
    return ocr


def read(ocr: RapidOCR, pages: Sequence[Image.Image]) -> tuple[list[list[str]], float]:
    """Each page's lines, and the seconds that all took."""
    start = time.perf_counter()
    return [list(getattr(ocr(page), "txts", None) or ()) for page in pages], time.perf_counter() - start


def main() -> None:
    import fastnorm.onnx

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, nargs="*")
    try:
        pages = [ImageOps.exif_transpose(Image.open(path)) for path in parser.parse_args().images]
    except OSError as error:
        parser.error(str(error))
    pages = [page.convert("RGB") for page in pages] or [
        drawn_page(*size, seed) for seed, size in enumerate(SIZES)
    ]
    expected, their_seconds = read(reader(), pages)
    fastnorm.onnx.install()  # `fastnorm exec python app.py` does this for a program that you cannot edit
    found, seconds = read(reader(), pages)
    for page, lines in zip(pages, found):
        print(f"{page.width}x{page.height}, {len(lines)} lines: {' / '.join(lines)[:70]}")
    print(f"ONNX Runtime {their_seconds:.2f} s, fastnorm {seconds:.2f} s: {their_seconds / seconds:.2f}x")
    if found != expected:
        sys.exit(f"The text differs:\n{expected}\n{found}")
    print("The text is the same.")


if __name__ == "__main__":
    main()
