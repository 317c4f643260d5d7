#!/usr/bin/env bash
# Compiles every kernel for Intel's GPUs, or for the targets given. Needs no GPU.
# PyPI's one triton-xpu is an old beta, and Debian's ocloc is older, so several kernels are known to spill.
# shellcheck source=lanes/common.sh
source "$(dirname "$0")/common.sh"

# Every Triton has the same import name, so this one gets a folder of its own.
triton=${XPU_VENV:-.venv-xpu}
if [[ ! -d $triton/triton_xpu-3.3.0b1.dist-info ]]; then
    "$python" -m pip install --quiet --no-deps --upgrade --target "$triton" triton-xpu==3.3.0b1
fi
if ! command -v ocloc >/dev/null; then
    if ((EUID)); then
        echo "ocloc is missing: sudo apt-get install intel-opencl-icd" >&2
        exit 1
    fi
    apt-get update -qq
    apt-get install -qq --no-install-recommends intel-opencl-icd
fi

(($#)) || set -- pvc dg2
PYTHONPATH=$triton${PYTHONPATH:+:$PYTHONPATH} \
    "$python" -m lanes.compiling --json "$REPORTS/compile-xpu.json" "$@"
