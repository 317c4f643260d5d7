"""A simulated accelerator. It computes on the host, but forbids what a real device forbids."""

from manyrail.sdk import Platform, PlatformEntry, Probe, hookimpl

MANYRAIL_CONTRACT = 1


def _create(_options: object) -> Platform:
    from manyrail_simulated.platform import SimulatedPlatform

    return SimulatedPlatform()


@hookimpl
def manyrail_platforms() -> list[PlatformEntry]:
    # Below even the reference platform: it is only ever chosen by name.
    probe = Probe(True, "a simulation, which needs no hardware", priority=-1)
    return [PlatformEntry(name="simulated", probe=lambda: probe, create=_create)]
