"""Runs llama.cpp's converter on many folders, in a process with llama.cpp's own `gguf` package."""

import json
import os
import sys

if __name__ == "__main__":
    sys.path[0] = os.environ["LLAMA_CPP_SOURCE"]
    import convert_hf_to_gguf
    from conversion.base import TextModel

    # It tells pre-tokenizers apart by what real vocabularies make of a text.
    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    for arguments in json.loads(sys.argv[1]):
        sys.argv[1:] = arguments
        convert_hf_to_gguf.main()
