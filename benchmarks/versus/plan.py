"""What is measured, and what we aim for."""

from dataclasses import dataclass

from benchmarks.workloads import CROWD, DECODE, LONG, PREFILL, SHARED, SINGLE, Workload

MANYRAIL, LLAMA_CPP, OPENVINO = "Manyrail", "llama.cpp", "OpenVINO"
PEERS = (LLAMA_CPP, OPENVINO)
WORKLOADS = (DECODE, SINGLE, PREFILL, CROWD, SHARED, LONG)


@dataclass(frozen=True)
class Precision:
    bits: int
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


PRECISIONS = {
    "16-bit": Precision(16, ("f16", "bf16"), "fp16", workloads=WORKLOADS),
    "int8": Precision(8, ("q8_0",), "int8", quantization="int8", workloads=WORKLOADS),
    "int4": Precision(4, ("q4_0",), quantization="int4"),
    "Q8_0": Precision(8, ("q8_0",), same_file=True),
    "Q4_0": Precision(4, ("q4_0",), same_file=True),
}

# Our speed over each peer's, by precision and workload.
RATIO_TARGETS: dict[tuple[str, str], dict[str, float]] = {
    ("16-bit", "single"): {LLAMA_CPP: 1.4, OPENVINO: 1.5},
    ("16-bit", "prefill"): {LLAMA_CPP: 1.3, OPENVINO: 1.1},
    ("16-bit", "crowd"): {LLAMA_CPP: 1.6, OPENVINO: 1.1},
    ("16-bit", "shared"): {LLAMA_CPP: 3.0, OPENVINO: 2.0},
    ("16-bit", "long"): {LLAMA_CPP: 1.3, OPENVINO: 1.1},
    ("int8", "single"): {LLAMA_CPP: 1.7, OPENVINO: 2.0},
    ("int8", "prefill"): {LLAMA_CPP: 1.6, OPENVINO: 1.1},
    ("int8", "crowd"): {LLAMA_CPP: 2.0, OPENVINO: 1.4},
    ("int8", "shared"): {LLAMA_CPP: 3.0, OPENVINO: 2.0},
    ("int8", "long"): {LLAMA_CPP: 1.5, OPENVINO: 1.1},
    ("int4", "decode"): {LLAMA_CPP: 1.7},
    ("Q8_0", "decode"): {LLAMA_CPP: 1.0},
    ("Q4_0", "decode"): {LLAMA_CPP: 1.0},
}
# Our share of the limit, and what that limit comes down to.
SHARE_TARGETS = {
    ("16-bit", "decode"): (0.85, "the read bandwidth"),
    ("16-bit", "prefill"): (0.80, "the float32 peak"),
    ("16-bit", "shared"): (0.70, "its limit"),
    ("int8", "shared"): (0.70, "its limit"),
}
MOST_PYTHON_SHARE = 0.10
LEAST_TOP_P_RATIO = 0.95
SPARE_MEMORY_BYTES = 500 << 20
