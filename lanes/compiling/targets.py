"""The GPUs that kernels are built for, and a fake Triton driver for each."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import triton
from triton.backends import backends
from triton.backends.compiler import GPUTarget

_KIB = 1024


@dataclass(frozen=True)
class Target:
    name: str
    backend: str
    arch: Any
    warp_size: int
    shared_limit: int
    """Bytes for one program, on the smallest such device."""
    emits_matrix: bool = True
    max_float32_head_size: int = 512
    """Its kernels decline wider ones."""
    is_variant: bool = False
    """Whether its launch table varies that of a target with less shared memory."""
    is_sampled: bool = False
    """Whether its table is so like another's that it is built as if it were borrowed."""
    borrowed_table: str | None = None
    """The target whose launch table it gets, if it has none by its own name."""

    @property
    def table(self) -> str:
        return self.borrowed_table or self.name

    @property
    def package(self) -> str:
        return "manyrail_kernels_xpu" if self.backend == "xpu" else "manyrail_kernels_cuda"

    @property
    def gpu(self) -> Any:
        return GPUTarget(self.backend, self.arch, self.warp_size)

    def activate(self) -> None:
        """From here on, a kernel's `warmup` compiles for this target."""
        if self.backend == "xpu":
            _skip_intel_device_query()
        driver = SimpleNamespace(
            get_current_target=lambda: self.gpu,
            get_current_device=lambda: self.name,  # the JIT keeps a cache for each device
            get_current_stream=lambda device: None,
        )
        triton.runtime.driver.set_active(driver)


def _skip_intel_device_query() -> None:
    """Intel's backend builds a helper against the SYCL runtime, only to name the architecture."""
    module = backends["intel"].compiler.__init__.__globals__  # loaded by path, so not importable
    module["compile_module_from_src"] = lambda *_: SimpleNamespace(parse_device_arch=lambda _: "")


def _intel(sub_group_sizes: list[int], is_pvc: bool) -> dict[str, Any]:
    return {
        "sub_group_sizes": sub_group_sizes,
        "has_subgroup_matrix_multiply_accumulate": True,
        "has_subgroup_2d_block_io": is_pvc,
        "has_bfloat16_conversions": is_pvc,
    }


TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", "cuda", 80, 32, 99 * _KIB),  # an A100 has 163, but others borrow its table
        Target("sm_86", "cuda", 86, 32, 99 * _KIB, borrowed_table="sm_80"),
        Target("sm_89", "cuda", 89, 32, 99 * _KIB, borrowed_table="sm_80"),
        Target("sm_90", "cuda", 90, 32, 227 * _KIB, is_variant=True),
        Target("sm_100", "cuda", 100, 32, 227 * _KIB, is_variant=True),
        Target("sm_120", "cuda", 120, 32, 99 * _KIB, borrowed_table="sm_80"),
        Target("gfx90a", "hip", "gfx90a", 64, 64 * _KIB, is_sampled=True),
        Target("gfx942", "hip", "gfx942", 64, 64 * _KIB),
        Target("gfx950", "hip", "gfx950", 64, 160 * _KIB, is_variant=True),
        Target("gfx1100", "hip", "gfx1100", 32, 64 * _KIB),
        Target("gfx1201", "hip", "gfx1201", 32, 64 * _KIB, is_sampled=True),
        Target("pvc", "xpu", _intel([16, 32], is_pvc=True), 32, 128 * _KIB),
        # DG2's DPAS needs sub-groups of 8. This Triton keeps to 32, and aborts if asked for 8.
        Target(
            "dg2",
            "xpu",
            _intel([8, 16, 32], is_pvc=False),
            32,
            64 * _KIB,
            emits_matrix=False,
            max_float32_head_size=256,
        ),
    )
}
