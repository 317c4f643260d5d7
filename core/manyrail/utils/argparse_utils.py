"""What scripts import from `vllm.utils.argparse_utils`."""

from manyrail.config.argument_parser import FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser"]
