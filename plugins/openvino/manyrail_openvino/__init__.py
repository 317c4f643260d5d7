"""The `openvino` platform, which compiles the whole model with OpenVINO's paged attention."""

from dataclasses import dataclass, replace
from importlib import metadata

from manyrail.sdk import Platform, PlatformEntry, PlatformError, Probe, hookimpl, host_threads

MANYRAIL_CONTRACT = 1

_RELEASE = "2026.4"
_REMEDY = f"install openvino~={_RELEASE}.0"


@dataclass(frozen=True)
class Options:
    """The settings of `--platform-option openvino.NAME=VALUE`."""

    device: str = "CPU"
    """OpenVINO's name for the device."""
    threads: int | None = None
    """By default, one for each physical core that the process can really use."""
    memory_share: float = 1.0
    """The part of the machine's memory that the engine may count on. Its processes divide it."""

    def __post_init__(self) -> None:
        if self.threads is not None and self.threads < 1:
            raise PlatformError(f"openvino.threads must be at least 1, not {self.threads}")
        if not 0 < self.memory_share <= 1:
            raise PlatformError(
                f"openvino.memory_share must be above 0 and at most 1, not {self.memory_share}"
            )


def _probe() -> Probe:
    try:
        version = metadata.version("openvino")
    except metadata.PackageNotFoundError:
        return Probe(False, f"openvino is not installed; {_REMEDY}")
    if not version.startswith(f"{_RELEASE}."):
        return Probe(False, f"it needs openvino {_RELEASE}, but {version} is installed; {_REMEDY}")
    return Probe(True, f"OpenVINO {version}")  # below `cpu`, so it runs only when it is asked for


def _create(options: Options) -> Platform:
    from manyrail_openvino.platform import OpenVinoPlatform

    return OpenVinoPlatform(options.device, options.threads or host_threads(), options.memory_share)


def _options_for_process(options: Options, _local_rank: int, num_processes: int) -> Options:
    threads = options.threads or max(1, host_threads() // num_processes)
    return replace(options, threads=threads, memory_share=options.memory_share / num_processes)


@hookimpl
def manyrail_platforms() -> list[PlatformEntry]:
    return [
        PlatformEntry(
            name="openvino",
            probe=_probe,
            create=_create,
            options=Options,
            place=_options_for_process,
        )
    ]
