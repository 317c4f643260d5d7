"""What is measured."""

from dataclasses import dataclass

from benchmarks.workloads import CROWD, DECODE, LONG, PREFILL, SHARED, SINGLE, Workload

MANYRAIL, LLAMA_CPP, OPENVINO = "Manyrail", "llama.cpp", "OpenVINO"
PEERS = (LLAMA_CPP, OPENVINO)
WORKLOADS = (DECODE, SINGLE, PREFILL, CROWD, SHARED, LONG)


@dataclass(frozen=True)
class Precision:
    bits: float
    gguf_types: tuple[str, ...]
    """llama.cpp gets the fastest of these."""
    openvino_format: str | None = None
    quantization: str | None = None
    same_file: bool = False
    """Whether Manyrail reads llama.cpp's file too."""
    workloads: tuple[Workload, ...] = (DECODE,)

    @property
    def peers(self) -> tuple[str, ...]:
        return PEERS if self.openvino_format else (LLAMA_CPP,)


def _gguf(kind: str, bits: float, *workloads: Workload) -> Precision:
    return Precision(bits, (kind,), same_file=True, workloads=workloads)


PRECISIONS = {
    "16-bit": Precision(16, ("f16", "bf16"), "fp16", workloads=WORKLOADS),
    "int8": Precision(8, ("q8_0",), "int8", quantization="int8", workloads=WORKLOADS),
    "int4": Precision(4, ("q4_0",), quantization="int4"),
    "Q8_0": _gguf("q8_0", 8, DECODE),
    "Q4_0": _gguf("q4_0", 4, DECODE),
    "Q6_K": _gguf("q6_k", 6.5625, SINGLE, PREFILL),
    "Q5_K_M": _gguf("q5_k_m", 5.5, SINGLE, PREFILL),
    "Q4_K_M": _gguf("q4_k_m", 4.5, SINGLE, PREFILL, CROWD),
    "IQ4_XS": _gguf("iq4_xs", 4.25, SINGLE, PREFILL),
}
