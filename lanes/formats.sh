#!/usr/bin/env bash
# AWQ and GPTQ checkpoints, packed by AutoAWQ's and AutoGPTQ's own code.
# shellcheck source=lanes/common.sh
source "$(dirname "$0")/common.sh"

# Their dependencies would replace torch, and the packing code needs none of them.
install() {
    "$python" -m pip install --quiet --no-deps --target "$scratch/site" "$@"
}
install autoawq==0.2.9 accelerate==1.10.1 compressed-tensors==0.11.0 frozendict==2.5.1
# Only its Python is used, so one wheel serves every machine.
install --only-binary :all: --python-version 3.11 --platform manylinux2014_x86_64 auto-gptq==0.7.1

PYTHONPATH=$scratch/site "$python" -m pytest tests/quantization/lane_tools.py "$@"
