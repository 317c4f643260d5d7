#!/usr/bin/env bash
# The GPU platforms' kernels and launch code, in Triton's interpreter. Arguments replace --quick.
# shellcheck source=lanes/common.sh
source "$(dirname "$0")/common.sh"

for platform in ${PLATFORMS:-cuda rocm xpu}; do
    conform "$platform-emulated" --platform "$platform" --emulate "${@:---quick}"
    require "$platform-emulated" --supplies attention sampler
done
