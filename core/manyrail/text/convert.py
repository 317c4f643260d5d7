"""Run as a child process: prints the pipeline that transformers builds for a tokenizer's folder."""

import json
import sys
from typing import Any


def convert(folder: str, trust_remote_code: bool) -> dict[str, Any]:
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    if (backend := getattr(loaded, "backend_tokenizer", None)) is None:
        raise TypeError(f"{type(loaded).__name__} has no `tokenizers` pipeline")
    return {
        "pipeline": backend.to_str(),
        "special_tokens": loaded.special_tokens_map,
        "split_special_tokens": bool(loaded.split_special_tokens),
    }


if __name__ == "__main__":
    try:
        print(json.dumps(convert(sys.argv[1], "--trust-remote-code" in sys.argv[2:])))
    except Exception as error:  # the parent reports the last line of stderr
        sys.exit(" ".join(f"{type(error).__name__}: {error}".split()))
