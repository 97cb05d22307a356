"""RapidOCR reads the same text once fastnorm is installed."""

import subprocess
import sys
from unittest import mock

from plans import EXAMPLES, example
from processes import output_of

from fastnorm.graph.plan import Plan

COMMAND = sys.executable, str(EXAMPLES / "ocr.py")


def test_pages_of_new_sizes_give_the_same_text_from_the_same_plans(install):
    ocr = example("ocr")
    pages = [ocr.drawn_page(*size, seed) for seed, size in enumerate([(500, 400), (420, 620)])]
    expected, _ = ocr.read(ocr.reader(), pages)
    install()
    with mock.patch("fastnorm.onnx.execution.stages.Plan", wraps=Plan) as prepared:
        found, _ = ocr.read(ocr.reader(), pages)
    assert found == expected and prepared.call_count == 3
    words = " ".join(line for page in found for line in page).split()
    assert sum(word in ocr.WORDS for word in words) > max(0.9 * len(words), 40)


def test_the_command_takes_images(tmp_path):
    page = example("ocr").drawn_page(400, 300, 1)
    page.convert("L").save(tmp_path / "page.png")
    page.crop((0, 0, 15, 15)).convert("P").save(tmp_path / "blank.gif")
    output = output_of(*COMMAND, str(tmp_path / "page.png"), str(tmp_path / "blank.gif"), timeout=180)
    assert "400x300, 5 lines" in output and "15x15, 0 lines" in output and "The text is the same" in output
    refused = subprocess.run([*COMMAND, __file__], capture_output=True, text=True)
    assert refused.returncode == 2 and "cannot identify image" in refused.stderr
