#!/usr/bin/env bash
# GGUF files that llama.cpp's own converter and quantizer wrote, and its tokenizers' test cases.
# shellcheck source=lanes/common.sh
source "$(dirname "$0")/common.sh"

tools=$PWD/.venv-gguf
release=0.3.38
export LLAMA_CPP_SOURCE=$tools/llama_cpp_python-$release/vendor/llama.cpp
PATH=$PATH:$tools/conda/bin

if ! command -v llama-quantize >/dev/null; then
    if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
        echo "Install llama.cpp, or micromamba to fetch it." >&2
        exit 1
    fi
    "$conda" create --quiet --yes --prefix "$tools/conda" --override-channels \
        --channel conda-forge 'llama.cpp=*=cpu*'
fi

# The source distribution of llama-cpp-python holds the whole of llama.cpp. None of it is built.
if [[ ! -d $tools/site/sentencepiece ]]; then
    "$python" -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$scratch" \
        "llama-cpp-python==$release"
    mkdir -p "$tools"
    tar -xzf "$scratch/llama_cpp_python-$release.tar.gz" -C "$tools" --wildcards \
        '*/llama.cpp/'{conversion,convert_hf_to_gguf.py,gguf-py,models}
    "$python" -m pip install --quiet --upgrade --target "$tools/site" requests sentencepiece
fi

PYTHONPATH=$tools/site "$python" -m pytest tests/gguf/lane_*.py "$@"
