"""The entry point of the `reference` platform: the host's processor, with no native code."""

from manyrail.sdk import Platform, PlatformEntry, Probe, hookimpl

MANYRAIL_CONTRACT = 1


def _create(_options: object) -> Platform:
    from manyrail.reference.platform import ReferencePlatform

    return ReferencePlatform()


@hookimpl
def manyrail_platforms() -> list[PlatformEntry]:
    probe = Probe(True, "plain torch on the host")
    return [PlatformEntry(name="reference", probe=lambda: probe, create=_create)]
