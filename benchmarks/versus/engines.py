"""The command line of each engine: Manyrail on its defaults, and each peer on its best settings.

A peer is an engine that Manyrail is compared with. Settings that were slower on AVX2 with a small
model are tried only with `--retune`.
"""

import itertools
import math
import platform
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import aiohttp
import gguf

from benchmarks.processes import manyrail_command, serving
from benchmarks.versus.precisions import Precision
from benchmarks.versus.roofline import ModelShape
from benchmarks.workloads import PrefixLoader, Workload, complete

MANYRAIL = "Manyrail"
LLAMA_CPP = "llama.cpp"
OPENVINO = "OpenVINO"
PEERS = (LLAMA_CPP, OPENVINO)


@dataclass(frozen=True)
class ServerConfig:
    """One way to start an engine's server."""

    label: str
    """Names these settings in the tables."""
    command: list[str]
    load_prefix: PrefixLoader | None = None


def peers_at(precision: Precision) -> tuple[str, ...]:
    """The peers that can run at this precision."""
    return PEERS if precision.openvino_format else (LLAMA_CPP,)


@dataclass(frozen=True)
class ServerConfigBuilder:
    """Builds each engine's `ServerConfig` for one model."""

    model: str
    shape: ModelShape
    peers_dir: Path
    """Holds the output of `build_llama_cpp.sh` and `build_openvino.sh`."""
    scratch_dir: Path
    num_threads: int
    retune: bool = False

    def manyrail(self, precision: Precision) -> ServerConfig:
        model = self._gguf_path(precision.gguf_types[0]) if precision.shares_gguf else self.model
        flags = ["--quantization", precision.quantization] if precision.quantization else []
        return ServerConfig("defaults", manyrail_command(model, *flags))

    def bits_read(self, precision: Precision, workload: Workload) -> float:
        """The mean bits of the weights that a decode step reads. A GGUF file mixes types."""
        if not precision.shares_gguf:
            return precision.bits
        num_bytes = num_weights = 0.0
        for tensor in gguf.GGUFReader(self._gguf_path(precision.gguf_types[0])).tensors:
            share = self.shape.active_experts(workload.requests) if "_exps" in tensor.name else 1
            if tensor.name != "token_embd.weight" or self.shape.tie_word_embeddings:
                num_bytes += share * int(tensor.n_bytes)
                num_weights += share * int(tensor.n_elements)
        return 8 * num_bytes / num_weights

    def candidates(self, peer: str, precision: Precision, workload: Workload) -> list[ServerConfig]:
        """The peer's configurations, of which the fastest is compared with Manyrail."""
        if peer == LLAMA_CPP:
            return self._llama_cpp(precision, workload)
        return self._openvino(precision, workload)

    def check_llama_cpp_build(self) -> None:
        """Exits if llama.cpp was built without AVX2, which would make the comparison unfair."""
        command = [self._llama_server(), "--model", self._gguf_path("f16"), "--ctx-size", "256"]
        # This verbosity would slow a measured run, so the check has a server of its own.
        with serving([*command, "--verbosity", "4"]) as server:
            if platform.machine() == "x86_64" and "AVX2 = 1" not in server.log.read_text():
                raise SystemExit("this llama.cpp does not report AVX2: it would be an unfair peer")

    def _llama_cpp(self, precision: Precision, workload: Workload) -> list[ServerConfig]:
        num_slots = workload.requests
        tokens_per_slot = 256 * (workload.sequence_length // 256 + 1)
        common = [
            self._llama_server(),
            *("--threads", str(self.num_threads)),
            *("--parallel", str(num_slots)),
            *("--ctx-size", str(num_slots * tokens_per_slot)),
            "--no-kv-unified",  # in a unified cache, every token attends over all the slots
            *("--cache-ram", "0"),  # no prompt recurs, so saving prompts would only cost time
            *("--ctx-checkpoints", "0"),  # and so would saving recurrent states along the way
            *("--samplers", "top_k", "--top-k", "1"),  # greedy, without the other samplers
            *("--slot-save-path", str(self.scratch_dir)),
        ]
        # Flash attention is faster in prefill, and as fast in decoding.
        flash_modes = ["on", "off"] if self.retune else ["on"]
        configs = []
        for gguf_type, flash_mode in itertools.product(precision.gguf_types, flash_modes):
            label = gguf_type.upper()
            if flash_mode == "off":
                label += ", no flash attention"
            command = [*common, "--model", self._gguf_path(gguf_type), "--flash-attn", flash_mode]
            configs.append(ServerConfig(label, command, partial(_copy_prefix_to_slots, num_slots)))
        return configs

    def _openvino(self, precision: Precision, workload: Workload) -> list[ServerConfig]:
        cache_gb = math.ceil(1.5 * self.shape.cache_bytes(workload.num_distinct_tokens) / 1e9)
        common = [
            self._built_path("openvino/env/bin/python"),
            "-P",  # keeps the modules in the script's folder from shadowing OpenVINO's imports
            str(Path(__file__).with_name("openvino_server.py")),
            self._built_path(f"openvino/{Path(self.model).name}-{precision.openvino_format}"),
            *("--threads", str(self.num_threads)),
            *("--cache-gb", str(cache_gb)),
            *("--batch-tokens", "1024"),  # a little faster than its default of 256
            *("--group-size", "64"),  # for int8 activations; a little faster than its default of 32
        ]
        if workload.shared_tokens:
            common.append("--prefix-caching")
        # An f16 cache is faster than the default u8 on long contexts, and as fast otherwise.
        cache_dtypes = ["f16", "bf16", "u8"] if self.retune else ["f16", "bf16"]
        return [
            ServerConfig(f"{dtype} cache", [*common, "--cache-type", dtype], _send_prefix)
            for dtype in cache_dtypes
        ]

    def _llama_server(self) -> str:
        return self._built_path("llama.cpp/build/bin/llama-server")

    def _gguf_path(self, gguf_type: str) -> str:
        return self._built_path(f"llama.cpp/{Path(self.model).name}-{gguf_type}.gguf")

    def _built_path(self, name: str) -> str:
        path = self.peers_dir / name
        if not path.exists():
            raise SystemExit(f"{path} is missing; `make bench-peers` builds it")
        return str(path)


async def _send_prefix(session: aiohttp.ClientSession, url: str, prefix: list[int]) -> None:
    await complete(session, url, prefix, 1)


async def _copy_prefix_to_slots(
    num_slots: int, session: aiohttp.ClientSession, url: str, prefix: list[int]
) -> None:
    """Computes the prefix in llama.cpp's slot 0, and restores that state into the other slots.

    A slot reuses only the tokens in its own cache.
    """
    await complete(session, url, prefix, 1, id_slot=0)
    for slot in range(num_slots):
        action = "save" if slot == 0 else "restore"
        route = f"{url}/slots/{slot}?action={action}"
        async with session.post(route, json={"filename": "prefix"}) as response:
            response.raise_for_status()
