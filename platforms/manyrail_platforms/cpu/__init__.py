"""The entry point of the `cpu` platform."""

from dataclasses import dataclass

from manyrail.sdk import Platform, PlatformEntry, Probe, hookimpl

MANYRAIL_CONTRACT = 1


@dataclass(frozen=True)
class CpuOptions:
    threads: int | None = None
    """By default, as many as the process can really run at once."""
    isa: str | None = None
    """The instruction set; by default the best that the processor has."""


def _create(options: CpuOptions) -> Platform:
    from manyrail_platforms.cpu.platform import CpuPlatform

    return CpuPlatform(options.threads, options.isa)


@hookimpl
def manyrail_platforms() -> list[PlatformEntry]:
    probe = Probe(True, "the host's processor", priority=10)
    return [PlatformEntry(name="cpu", probe=lambda: probe, create=_create, options=CpuOptions)]
