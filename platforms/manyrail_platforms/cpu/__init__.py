"""The entry point of the `cpu` platform."""

from dataclasses import dataclass, replace

from manyrail.sdk import Platform, PlatformEntry, PlatformError, Probe, hookimpl
from manyrail_platforms.cpu.shares import AUTO, share_of

MANYRAIL_CONTRACT = 1


@dataclass(frozen=True)
class CpuOptions:
    """The settings of `--platform-option cpu.NAME=VALUE`."""

    threads: int | None = None
    """By default, one for each physical core that the process can really use."""
    isa: str | None = None
    """The instruction set; by default the best that the processor has."""
    memory_share: float = 1.0
    """The part of the machine's memory that the engine may count on. Its processes divide it."""
    shared_memory: bool = True
    """Ranks on one machine exchange tensors through it; otherwise they use gloo."""
    bind: str = AUTO
    """`auto`, `nobind`, or the CPUs of each process on the machine, as in `0-31|32-63`."""

    def __post_init__(self) -> None:
        if not 0 < self.memory_share <= 1:
            raise PlatformError(
                f"cpu.memory_share must be above 0 and at most 1, not {self.memory_share}"
            )


def _create(options: CpuOptions) -> Platform:
    from manyrail_platforms.cpu.platform import CpuPlatform

    return CpuPlatform(
        options.threads, options.isa, options.memory_share, options.shared_memory, options.bind
    )


def _options_for_process(options: CpuOptions, local_rank: int, num_processes: int) -> CpuOptions:
    """The options of one of `num_processes` processes on this machine."""
    share = share_of(options.bind, options.threads, local_rank, num_processes)
    memory_share = options.memory_share / num_processes
    return replace(options, bind=share.bind, threads=share.threads, memory_share=memory_share)


@hookimpl
def manyrail_platforms() -> list[PlatformEntry]:
    probe = Probe(True, "the host's processor", priority=10)
    return [
        PlatformEntry(
            name="cpu",
            probe=lambda: probe,
            create=_create,
            options=CpuOptions,
            place=_options_for_process,
        )
    ]
