"""Gives Manyrail's log somewhere to go."""

import logging


def ensure_logging() -> None:
    """Logs to stderr, unless the application has set logging up itself."""
    logger = logging.getLogger("manyrail")
    if logger.hasHandlers():
        return
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    # If the application does so later, its handlers take over.
    handler.addFilter(lambda _: not logging.getLogger().handlers)
    logger.addHandler(handler)
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
