"""Show what each precision does to MiniLM's embeddings and to SmolLM2's next token, on real sentences."""

import argparse
import datetime
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import fastnorm.onnx
from fastnorm.runtime.precision import PRECISIONS

from .. import records, results, tables
from .cache import dynamically_quantized, feed_files, path_of, read_feed
from .figures import DYNAMIC
from .worker import Run

PARAGRAPHS = (
    (
        "The ferry leaves the harbour at seven, unless the fog is too thick to see the lighthouse.",
        "Most of the passengers are on their way to work, and have brought their own coffee.",
        "In winter the crossing takes twenty minutes longer, because the captain keeps close to the shore.",
        "A bridge has been promised for thirty years, but nobody on the island expects to see it.",
    ),
    (
        "Melt the butter in a wide pan, and cook the onions slowly until they are soft and golden.",
        "Add the rice, stir for a minute, and then pour in the hot stock a little at a time.",
        "When the grains are tender but still firm in the middle, take the pan off the heat.",
        "Season with salt and pepper, and serve at once with plenty of grated cheese.",
    ),
    (
        "I ordered a pair of walking boots on 3 March, and they still have not arrived.",
        "The tracking page says that the parcel was delivered, but I was at home all day.",
        "Could you please send another pair, or refund the $89 to my credit card?",
        "I need them before the end of the month, when I am going on holiday.",
    ),
    (
        "Plants use the energy of sunlight to turn water and carbon dioxide into sugar.",
        "The oxygen that they give off comes from the water, not from the air.",
        "At night they breathe as animals do, and burn some of what they made during the day.",
        "What is left over becomes wood, roots and seeds, on which almost all other life depends.",
    ),
    (
        "The server stopped answering requests shortly after midnight, when its disk filled up.",
        "An old script had been writing a copy of the database to the same folder every hour.",
        "We deleted the copies, restarted the service, and checked that no orders had been lost.",
        "From now on, an alert will be sent whenever less than ten percent of the space is free.",
    ),
    (
        "The home team was two goals behind at half time, and the crowd had begun to leave.",
        "Then a defender who had never scored before headed the ball in from a corner.",
        "The equalizer came in the last minute, from a penalty that the visitors still dispute.",
        "Both coaches said afterwards that a draw was a fair result, though neither looked pleased.",
    ),
)


def _engines(path: Path) -> Iterator[tuple[str, Run]]:
    """The first is the reference."""

    def peer(file: Path) -> Run:
        return partial(onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"]).run, None)

    yield "ORT", peer(path)
    for precision in PRECISIONS:
        yield f"fn {precision}", partial(fastnorm.onnx.load(path, precision=precision).run, None)
    yield DYNAMIC.title, peer(dynamically_quantized(path))


def _tokens(source: str, texts: list[str]) -> list[np.ndarray]:
    tokenizer = Tokenizer.from_file(hf_hub_download(source, "tokenizer.json")).compile()
    padded = map(tokenizer.encode, texts)
    return [np.array([tokens.ids[: sum(tokens.attention_mask)]], np.int64) for tokens in padded]


def _embedding(run: Run, ids: np.ndarray) -> np.ndarray:
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    mean = run(feed)[0].mean(1, np.float64)
    return mean / np.linalg.norm(mean)


def _next_tokens(run: Run, ids: np.ndarray) -> np.ndarray:
    """Feed a text to SmolLM2 token by token, and note which token it expects after each."""
    feed, chosen = read_feed(feed_files("smollm2")[0]), []
    past = {name: array[:, :, :0] for name, array in feed.items() if name.startswith("past")}
    for place in range(ids.size):
        token = {"input_ids": ids[:, [place]], "position_ids": np.array([[place]], np.int64)}
        logits, *present = run(token | past | {"attention_mask": np.ones((1, place + 1), np.int64)})
        past = dict(zip(past, present))
        chosen.append(logits.argmax())
    return np.array(chosen)


def _answers(
    name: str, texts: list[np.ndarray], answer: Callable[[Run, np.ndarray], np.ndarray]
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The reference's answers, and each other engine's."""
    found = {
        title: np.concatenate([answer(run, ids) for ids in texts]) for title, run in _engines(path_of(name))
    }
    return found.pop("ORT"), found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models.language", description=__doc__)
    parser.add_argument("--write", action="store_true", help="render the table in docs/results")
    write = parser.parse_args().write
    sentences = [sentence for paragraph in PARAGRAPHS for sentence in paragraph]
    tokens = _tokens("sentence-transformers/all-MiniLM-L6-v2", sentences)
    expected, found = _answers("minilm", tokens, _embedding)
    cosines = [(embeddings * expected).sum(1) for embeddings in found.values()]
    tokens = _tokens("HuggingFaceTB/SmolLM2-135M-Instruct", list(map(" ".join, PARAGRAPHS)))
    expected, found = _answers("smollm2", tokens, _next_tokens)
    rows = [
        ["", *found],
        ["MiniLM: mean cosine", *(f"{values.mean():.5f}" for values in cosines)],
        ["MiniLM: least cosine", *(f"{values.min():.5f}" for values in cosines)],
        ["SmolLM2: same next token", *(f"{(chosen == expected).mean():.1%}" for chosen in found.values())],
    ]
    note = (
        f"Each is against ONNX Runtime (ORT) on the float file, over {len(sentences)} sentences and "
        f"{len(expected)} tokens. *{DYNAMIC.title}* is its own dynamic quantization, per channel. "
        f"Measured on {datetime.date.today()} on {records.hardware()}. Command: ``{parser.prog}``."
    )
    print(*tables.aligned(rows), note.replace("``", ""), sep="\n")
    if write:
        results.write("language.rst", tables.rst(tables.rst_table(rows), note))


if __name__ == "__main__":
    main()
