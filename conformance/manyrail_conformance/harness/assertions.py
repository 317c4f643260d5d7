"""The exceptions by which a case fails or is skipped."""


class Mismatch(Exception):  # noqa: N818 - an outcome, not an error
    """The platform did not do what the contract says. The case's outcome is `failed`."""


class NotDeclared(Exception):  # noqa: N818 - an outcome, not an error
    """The platform does not declare what the case tests. The case's outcome is `unsupported`."""


class NotEnoughMemory(NotDeclared):
    """The machine is too small for the case."""


def expect(condition: object, message: str) -> None:
    """Fails the case unless `condition` is true. Unlike `assert`, it survives `python -O`."""
    if not condition:
        raise Mismatch(message)
