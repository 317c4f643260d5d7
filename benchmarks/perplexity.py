"""Perplexity of each quantization, on Manyrail and on llama.cpp, over the same tokens.

The text is cut into chunks, and each chunk's second half is scored, as in llama-perplexity.
Finished rows are kept in a JSON file, so a second run resumes where the first stopped.
"""

import argparse
import gzip
import json
import math
import os
import re
import struct
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoTokenizer

from manyrail import LLM, SamplingParams
from manyrail.checkpoints.loader import open_weights
from manyrail.checkpoints.source import ModelSource
from manyrail.checkpoints.tensor_files import TensorFiles
from manyrail.discovery import discover
from manyrail.models.registry import read_model_config
from manyrail.sdk import LinearWeights, QuantizedWeights, host_threads
from manyrail_kernels_cpu.code_storage import narrowest_storage
from manyrail_kernels_cpu.scale_storage import smallest_scales

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHUNK_TOKENS = 512
SETTINGS: dict[str, dict[str, Any]] = {
    "16-bit": {},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "int8-cache": {"kv_cache_dtype": "int8"},
    "fp8-cache": {"kv_cache_dtype": "fp8"},
}
GGUF_TYPES = ("f16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0")
ROWS = (*SETTINGS, *GGUF_TYPES, *(f"llama.cpp/{gguf_type}" for gguf_type in GGUF_TYPES))


def fetch_text(folder: Path) -> Path:
    """Downloads The Devil's Dictionary from Debian, and writes it with one paragraph per line."""
    path = folder / "devils-dictionary.txt"
    if path.exists():
        return path
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["apt-get", "download", "-qq", "dict-devil"], cwd=scratch, check=True)
        subprocess.run(["dpkg-deb", "-x", next(Path(scratch).glob("*.deb")), scratch], check=True)
        book = gzip.decompress(Path(scratch, "usr/share/dictd/devil.dict.dz").read_bytes()).decode()
    paragraphs = re.split(r"\n\s*\n", book[book.index("ABASEMENT") :])
    path.write_text("\n".join(" ".join(paragraph.split()) for paragraph in paragraphs))
    return path


@dataclass(frozen=True)
class LlamaCpp:
    """Runs llama-perplexity on the text."""

    folder: Path
    model: str
    text: Path
    num_chunks: int

    def file(self, gguf_type: str) -> Path:
        return self.folder / f"{Path(self.model).name}-{gguf_type}.gguf"

    def perplexity(self, gguf_type: str) -> float:
        log = subprocess.run(self._command(gguf_type), capture_output=True, text=True, check=True)
        return float(re.findall(r"Final estimate: PPL = ([\d.]+)", log.stdout + log.stderr)[0])

    def token_ids(self, gguf_type: str) -> list[int]:
        """The text as llama.cpp tokenizes it.

        Its logits file starts with the ids, so the process is killed once those are read.
        """
        read_fd, write_fd = os.pipe()
        command = [*self._command(gguf_type), "--save-all-logits", f"/dev/fd/{write_fd}"]
        layout = struct.Struct(f"<20x{self.num_chunks * CHUNK_TOKENS}i")
        with (
            subprocess.Popen(command, pass_fds=[write_fd], stderr=subprocess.DEVNULL) as process,
            os.fdopen(read_fd, "rb") as pipe,
        ):
            os.close(write_fd)
            header = pipe.read(layout.size)
            process.kill()
        return list(layout.unpack(header))

    def _command(self, gguf_type: str) -> list[str]:
        return [
            str(self.folder / "build/bin/llama-perplexity"),
            *("--model", str(self.file(gguf_type)), "--file", str(self.text), "--no-escape"),
            *("--ctx-size", str(CHUNK_TOKENS), "--batch-size", str(CHUNK_TOKENS)),
            *("--chunks", str(self.num_chunks), "--threads", str(host_threads())),
        ]


def perplexity(model: str, token_ids: list[int], **settings: Any) -> float:
    params = SamplingParams(max_tokens=1, prompt_logprobs=0, temperature=0)
    logprobs = []
    with LLM(model, max_model_len=2 * CHUNK_TOKENS, kv_cache_memory_bytes="64M", **settings) as llm:
        for start in range(0, len(token_ids), CHUNK_TOKENS):
            chunk = token_ids[start : start + CHUNK_TOKENS]
            [result] = llm.generate({"prompt_token_ids": chunk}, params, use_tqdm=False)
            for position in range(CHUNK_TOKENS // 2 + 1, CHUNK_TOKENS):
                entries = (result.prompt_logprobs or [])[position] or {}
                logprobs.append(entries[chunk[position]].logprob)
    return math.exp(-math.fsum(logprobs) / len(logprobs))


def weight_bytes(model: str, quantization: str | None) -> int:
    """The size of the model's weights as the CPU kernels hold them."""
    source = ModelSource.open(model)
    config = read_model_config(source, discover())
    files = TensorFiles(source, "auto", config.translation)
    weights = open_weights(source, config, "auto", None, quantization, packs_narrow_codes=True)
    total = 0
    for name in files.names():
        tensor = files.read(name)
        if tensor.ndim == 1:
            total += tensor.nbytes
        elif tensor.ndim == 2:  # the rest are saved attention masks
            module = name.removeprefix("model.").removeprefix("transformer.")
            projection = weights.load_projection(module.removesuffix(".weight"), *tensor.shape)
            total += packed_bytes(projection.read())
    return total


def packed_bytes(weights: LinearWeights | QuantizedWeights) -> int:
    if isinstance(weights, LinearWeights):
        return weights.weight.nbytes
    scaling = smallest_scales(weights)
    codes = narrowest_storage(weights.layout, weights.codes, scaling.group_size).layout
    code_bits = {"int4": 4, "codebook": 4, "int5": 5}.get(codes, 8)
    scales = [field for field in scaling if isinstance(field, Tensor)]
    return math.prod(weights.shape) * code_bits // 8 + sum(tensor.nbytes for tensor in scales)


def measure(model: str, row: str, token_ids: list[int], llama_cpp: LlamaCpp) -> dict[str, float]:
    """The size and perplexity for one of `ROWS`."""
    if row in SETTINGS:
        settings = SETTINGS[row]
        size = weight_bytes(model, settings.get("quantization"))
        return {"bytes": size, "perplexity": perplexity(model, token_ids, **settings)}
    gguf_type = row.removeprefix("llama.cpp/")
    if row in GGUF_TYPES:
        value = perplexity(str(llama_cpp.file(gguf_type)), token_ids)
    elif llama_cpp.token_ids(gguf_type) == token_ids:
        value = llama_cpp.perplexity(gguf_type)
    else:
        raise SystemExit(
            f"llama.cpp splits the text into other tokens with {llama_cpp.file(gguf_type)}"
        )
    return {"bytes": llama_cpp.file(gguf_type).stat().st_size, "perplexity": value}


def print_table(results: dict[str, dict[str, float]]) -> None:
    def cell(row: str, baseline: str) -> str:
        if row not in results:
            return ""
        value = results[row]["perplexity"]
        if row == baseline or baseline not in results:
            return f"{value:.3f}"
        return f"{value:.3f} ({value / results[baseline]['perplexity'] - 1:+.2%})"

    print("| Weights | MB | Manyrail | llama.cpp |\n|---|---|---|---|")
    for row in (*SETTINGS, *GGUF_TYPES):
        result = results.get(row) or results.get(f"llama.cpp/{row}")
        if result:
            ours = cell(row, "16-bit")
            theirs = cell(f"llama.cpp/{row}", "llama.cpp/f16")
            print(f"| {row} | {result['bytes'] / 1e6:.0f} | {ours} | {theirs} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="the folder that build_llama_cpp.sh filled")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="as build_llama_cpp.sh was given it")
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=ROWS)
    parser.add_argument("--chunks", type=int, default=40)
    parser.add_argument("--results", type=Path, help="by default in reports/")
    args = parser.parse_args()
    path = args.results or Path(f"reports/perplexity-{Path(args.model).name}-{args.chunks}.json")
    path.parent.mkdir(parents=True, exist_ok=True)

    def saved() -> dict[str, dict[str, float]]:
        return json.loads(path.read_text()) if path.exists() else {}

    llama_cpp = LlamaCpp(args.llama_cpp, args.model, fetch_text(args.llama_cpp), args.chunks)
    token_ids = AutoTokenizer.from_pretrained(args.model).encode(
        llama_cpp.text.read_text(), verbose=False
    )
    max_chunks = len(token_ids) // CHUNK_TOKENS
    if not 0 < args.chunks <= max_chunks:
        parser.error(f"--chunks must be from 1 to {max_chunks}")
    for row in args.rows:
        if row not in saved():
            result = measure(args.model, row, token_ids[: args.chunks * CHUNK_TOKENS], llama_cpp)
            path.write_text(json.dumps(saved() | {row: result}, indent=2))
    print_table(saved())


if __name__ == "__main__":
    main()
