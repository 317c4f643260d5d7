"""How each engine is started: Manyrail on its defaults, and each peer on its best settings.

A peer's function lists its candidates. Those that lost when we tried them, on AVX2 with a small
model, are listed only under `retune`.
"""

import itertools
import math
import platform
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import aiohttp

from benchmarks.processes import manyrail_command, serving
from benchmarks.versus.limits import Shape
from benchmarks.versus.plan import LLAMA_CPP, Precision
from benchmarks.workloads import Primer, Workload, complete


@dataclass(frozen=True)
class Entrant:
    settings: str
    command: list[str]
    prime: Primer | None = None


@dataclass(frozen=True)
class Lineup:
    model: str
    shape: Shape
    folder: Path
    """Holds what the two build scripts made."""
    scratch: Path
    threads: int
    retune: bool = False

    def manyrail(self, precision: Precision) -> Entrant:
        model = self._gguf(precision.gguf_types[0]) if precision.same_file else self.model
        flags = ["--quantization", precision.quantization] if precision.quantization else []
        return Entrant("defaults", manyrail_command(model, *flags))

    def candidates(self, peer: str, precision: Precision, workload: Workload) -> list[Entrant]:
        return (self._llama_cpp if peer == LLAMA_CPP else self._openvino)(precision, workload)

    def ensure_fair_llama_cpp(self) -> None:
        command = [self._llama_server(), "--model", self._gguf("f16"), "--ctx-size", "256"]
        with serving([*command, "--verbosity", "4"]) as server:  # too talkative to be measured
            if platform.machine() == "x86_64" and "AVX2 = 1" not in server.log.read_text():
                raise SystemExit("this llama.cpp does not report AVX2: it would be an unfair peer")

    def _llama_cpp(self, precision: Precision, workload: Workload) -> list[Entrant]:
        slots, slot_tokens = workload.requests, 256 * (workload.length // 256 + 1)
        common = [
            self._llama_server(),
            *("--threads", str(self.threads)),
            # A cache for each slot: in a unified one, every token attends over all the slots.
            *("--parallel", str(slots), "--ctx-size", str(slots * slot_tokens), "--no-kv-unified"),
            *("--cache-ram", "0"),  # no prompt recurs, so saving them would only slow it
            *("--samplers", "top_k", "--top-k", "1"),  # greedy, without the rest of its chain
            *("--slot-save-path", str(self.scratch)),
        ]
        # Flash attention was faster on prompts, and as fast in decoding.
        flashes = ["on", "off"] if self.retune else ["on"]
        return [
            Entrant(
                kind.upper() if flash == "on" else f"{kind.upper()}, no flash attention",
                [*common, "--model", self._gguf(kind), "--flash-attn", flash],
                partial(_copy_prefix_to_slots, slots),
            )
            for kind, flash in itertools.product(precision.gguf_types, flashes)
        ]

    def _openvino(self, precision: Precision, workload: Workload) -> list[Entrant]:
        cache_gb = math.ceil(1.5 * self.shape.cache_bytes(workload.distinct_tokens) / 1e9)
        common = [
            self._built("openvino/env/bin/python"),
            "-P",  # its folder has other modules, which must not shadow any
            str(Path(__file__).with_name("openvino_server.py")),
            self._built(f"openvino/{Path(self.model).name}-{precision.openvino_format}"),
            *("--threads", str(self.threads), "--cache-gb", str(cache_gb)),
            *("--batch-tokens", "1024"),  # a little faster than its default of 256
            *("--group-size", "64"),  # for int8 activations; a little faster than its 32
            *(["--prefix-caching"] if workload.shared_tokens else []),
        ]
        # Beside its default of u8, an f16 cache was faster at length, and as fast otherwise.
        return [
            Entrant(f"{kind} cache", [*common, "--cache-type", kind], _send_prefix)
            for kind in (["f16", "bf16", "u8"] if self.retune else ["f16"])
        ]

    def _llama_server(self) -> str:
        return self._built("llama.cpp/build/bin/llama-server")

    def _gguf(self, kind: str) -> str:
        return self._built(f"llama.cpp/{Path(self.model).name}-{kind}.gguf")

    def _built(self, name: str) -> str:
        if not (path := self.folder / name).exists():
            raise SystemExit(f"{path} is missing; `make bench-peers` builds it")
        return str(path)


async def _send_prefix(session: aiohttp.ClientSession, url: str, prefix: list[int]) -> None:
    await complete(session, url, prefix, 1)


async def _copy_prefix_to_slots(
    slots: int, session: aiohttp.ClientSession, url: str, prefix: list[int]
) -> None:
    """A slot of llama.cpp reuses only what it holds itself, but it can load another's state."""
    await complete(session, url, prefix, 1, id_slot=0)
    for slot in range(slots):
        route = f"{url}/slots/{slot}?action={'restore' if slot else 'save'}"
        async with session.post(route, json={"filename": "prefix"}) as response:
            response.raise_for_status()
