"""The weight precisions that are compared, and the workloads that run at each."""

from dataclasses import dataclass

from benchmarks.workloads import CROWD, DECODE, LONG, PREFILL, SHARED, SINGLE, Workload

WORKLOADS = (DECODE, SINGLE, PREFILL, CROWD, SHARED, LONG)


@dataclass(frozen=True)
class Precision:
    """One weight precision, as each engine spells it."""

    bits: float
    gguf_types: tuple[str, ...]
    """llama.cpp runs the fastest of these."""
    openvino_format: str | None = None
    """None if OpenVINO is not compared at this precision."""
    quantization: str | None = None
    """Manyrail's `--quantization`."""
    shares_gguf: bool = False
    """Whether Manyrail reads llama.cpp's file instead of the checkpoint."""
    workloads: tuple[Workload, ...] = (DECODE,)


def _gguf(gguf_type: str, bits: float, *workloads: Workload) -> Precision:
    return Precision(bits, (gguf_type,), shares_gguf=True, workloads=workloads)


PRECISIONS = {
    "16-bit": Precision(16, ("f16", "bf16"), "fp16", workloads=WORKLOADS),
    "int8": Precision(8, ("q8_0",), "int8", quantization="int8", workloads=WORKLOADS),
    "int4": Precision(
        4, ("q4_k_m",), quantization="int4", workloads=(DECODE, SINGLE, PREFILL, CROWD)
    ),
    "Q8_0": _gguf("q8_0", 8, DECODE),
    "Q4_0": _gguf("q4_0", 4, DECODE),
    "Q6_K": _gguf("q6_k", 6.5625, SINGLE, PREFILL),
    "Q5_K_M": _gguf("q5_k_m", 5.5, SINGLE, PREFILL),
    "Q4_K_M": _gguf("q4_k_m", 4.5, SINGLE, PREFILL, CROWD),
    "IQ4_XS": _gguf("iq4_xs", 4.25, SINGLE, PREFILL),
}
