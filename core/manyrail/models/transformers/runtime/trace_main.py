"""A child process that traces a model, and prints its description or why it is refused."""

import sys
from pathlib import Path

import msgspec

from manyrail import sdk
from manyrail.checkpoints.source import ModelSource
from manyrail.ipc.child_process import exit_with_parent
from manyrail.models.transformers.description import TraceRequest


def main() -> None:
    exit_with_parent()  # before the imports, which take seconds
    from manyrail.models.transformers.runtime.trace import trace_checkpoint

    request = msgspec.json.decode(sys.stdin.buffer.read(), type=TraceRequest)
    source = ModelSource(
        Path(request.folder),
        request.repo_id,
        access=request.access,
        config_overrides=request.config_overrides,
    )
    try:
        result = msgspec.json.encode(trace_checkpoint(source, request.trust_remote_code))
    except sdk.Unsupported as reason:
        result = msgspec.json.encode(str(reason))
    print(f"\n{result.decode()}")


if __name__ == "__main__":
    main()
