"""What is recorded of each build, and what the lane demands of it."""

from collections.abc import Iterator
from dataclasses import dataclass

from lanes.compiling.spills import allowed_spill_bytes

_MATMUL_KERNELS = {
    "attend",
    "attend_pages",
    "attend_packed",
    "attend_latent",
    "score_tokens",
    "score_spans",
    "matmul",
    "batched_matmul",
    "lora_matmul",
}


@dataclass(frozen=True, kw_only=True)
class Build:
    """One compiled kernel, and the resources that it uses."""

    target: str
    kernel: str
    dtype: str
    case: str
    head_size: int | None
    grid_axes: int
    tile: str
    registers: int
    shared_bytes: int
    shared_limit: int
    spill_bytes: int
    matrix_instruction: str | None
    bytes_in_flight: int | None = None
    """Of later tiles, during a product. Known for NVIDIA's loops alone."""
    reads_unfinished_product: bool = False

    @property
    def label(self) -> str:
        """Split attention has a third axis, for the segments."""
        is_split = self.head_size is not None and self.grid_axes == 3
        return f"{self.kernel} (split)" if is_split else self.kernel


def find_problems(build: Build, *, emits_matrix: bool = True) -> Iterator[str]:
    """The reasons why a build would be slow or wrong on its device."""
    instruction = build.matrix_instruction or ""
    is_16_bit_matmul = build.kernel in _MATMUL_KERNELS and build.dtype != "float32"
    if emits_matrix and is_16_bit_matmul and not instruction:
        yield "has no matrix instruction"
    if is_16_bit_matmul and build.bytes_in_flight == 0:
        yield "loads no tile during its products"
    if build.reads_unfinished_product:
        yield "reads a product without waiting for it"
    if "tf32" in instruction or "xf32" in instruction:
        yield f"rounds float32, in {instruction}"
    if build.shared_bytes > build.shared_limit:
        yield f"takes {build.shared_bytes} bytes of shared memory, of {build.shared_limit}"
    allowed = allowed_spill_bytes(build.target, build.kernel, f"{build.dtype} {build.case}")
    if build.spill_bytes > allowed:
        yield f"spills {build.spill_bytes} bytes, of {allowed} allowed"
