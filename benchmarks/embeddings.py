"""Embeds texts of mixed length with Manyrail, sentence-transformers and ONNX Runtime.

All run on every core, and are timed from strings to vectors. The peers compute in float32. They
sort the texts by length, so that they pad little, and each gets its fastest batch size.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.optimizer import optimize_model
from sentence_transformers import SentenceTransformer

from benchmarks.perplexity import fetch_text
from benchmarks.rounds import describe_ratio, run_interleaved
from manyrail import LLM

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
_BATCH_SIZES = (2, 4, 8, 16, 32)

Embed = Callable[[Sequence[str]], np.ndarray]


def mixed_texts(book: str, count: int) -> list[str]:
    """Passages of 3 to 200 words, from queries to chunks of documents: log-uniform in length."""
    rng = random.Random(0)
    words = book.split()
    lengths = [round(3 * (200 / 3) ** rng.random()) for _ in range(count)]
    starts = [rng.randrange(len(words) - length) for length in lengths]
    return [" ".join(words[start:][:length]) for start, length in zip(starts, lengths, strict=True)]


class OnnxEmbedder:
    """The exported model, with mean pooling in numpy."""

    def __init__(self, path: str, tokenizer: Any, max_length: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self._tokenize = partial(tokenizer, truncation=True, max_length=max_length)

    def __call__(self, texts: Sequence[str], batch_size: int) -> np.ndarray:
        token_ids = self._tokenize(list(texts)).input_ids
        order = np.argsort([len(each) for each in token_ids])
        vectors = []
        for first in range(0, len(order), batch_size):
            rows = [token_ids[index] for index in order[first : first + batch_size]]
            padded = np.zeros((len(rows), len(rows[-1])), np.int64)
            for index, row in enumerate(rows):
                padded[index, : len(row)] = row
            mask = (padded != 0).astype(np.int64)
            inputs = {"input_ids": padded, "attention_mask": mask, "token_type_ids": padded * 0}
            hidden_states = self._session.run(None, inputs)[0]
            vectors.append(np.einsum("btf,bt->bf", hidden_states, mask.astype(np.float32)))
        sums = np.concatenate(vectors)[np.argsort(order)]
        return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True))


def _onnx_variants(tokenizer: Any, max_length: int) -> list[OnnxEmbedder]:
    """As exported, and with attention fused by ONNX Runtime's optimizer for transformers."""
    exported = hf_hub_download(ONNX_MODEL, "onnx/model.onnx")
    with tempfile.TemporaryDirectory() as folder:
        fused = f"{folder}/fused.onnx"
        optimize_model(exported, "bert").save_model_to_file(fused)
        return [OnnxEmbedder(path, tokenizer, max_length) for path in (exported, fused)]


def _embed(llm: LLM, texts: Sequence[str]) -> np.ndarray:
    outputs = llm.embed(texts, truncate_prompt_tokens=-1, use_tqdm=False)
    return np.array([output.outputs.embedding for output in outputs])


def _seconds(embed: Embed, texts: Sequence[str]) -> float:
    time.sleep(0.3)  # until the threads of the one before have stopped spinning
    start = time.perf_counter()
    embed(texts)
    return time.perf_counter() - start


def _fastest(
    variants: Sequence[Callable[..., np.ndarray]], texts: Sequence[str]
) -> partial[np.ndarray]:
    choices = [partial(each, batch_size=size) for each in variants for size in _BATCH_SIZES]
    return min(choices, key=lambda embed: _seconds(embed, texts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the text is kept")
    parser.add_argument("--texts", type=int, default=2000)
    parser.add_argument("--turns", type=int, default=7, help="the number of rounds")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    texts = mixed_texts(fetch_text(args.folder).read_text(), args.texts)

    peer = SentenceTransformer(MODEL, device="cpu")
    max_length = peer.max_seq_length
    assert max_length is not None
    onnx_variants = _onnx_variants(peer.tokenizer, max_length)
    sample = texts[: len(texts) // 4]
    peers = {
        "sentence-transformers": _fastest([peer.encode], sample),
        "ONNX Runtime": _fastest(onnx_variants, sample),
    }
    ours = {
        f"Manyrail with dtype {dtype}": partial(_embed, LLM(MODEL, dtype=dtype, platform="cpu"))
        for dtype in ("auto", "float32")
    }
    lengths = [len(each) for each in peer.tokenizer(texts, truncation=True).input_ids]
    print(f"{len(texts)} texts of {min(lengths)} to {max(lengths)} tokens, {sum(lengths)} in all")

    engines = ours | peers
    vectors = {name: embed(texts) for name, embed in engines.items()}
    timers = {name: partial(_seconds, embed, texts) for name, embed in engines.items()}
    seconds = run_interleaved(timers, args.turns)
    for name, embed in engines.items():
        print(f"{name}: {len(texts) / median(seconds[name]):.0f} texts/s", embed.keywords or "")
        for other in peers if name in ours else ():
            difference = np.abs(vectors[name] - vectors[other]).max()
            ratio = describe_ratio(seconds[other], seconds[name])
            print(f"  {ratio} {other}, and at most {difference:.1e} from its vectors")


if __name__ == "__main__":
    main()
