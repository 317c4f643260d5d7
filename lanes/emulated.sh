#!/usr/bin/env bash
# The GPU platforms' kernels and launch code, in Triton's interpreter. Arguments replace --quick.
# shellcheck source=lanes/common.sh
source "$(dirname "$0")/common.sh"

for platform in ${PLATFORMS:-cuda rocm xpu}; do
    conform "$platform-emulated" --platform "$platform" --emulate "${@:---quick}"
    require "$platform-emulated" --supplies attention sampler \
        latent_attention token_indexer block_indexer grouped_route batched_linear \
        causal_conv gated_delta_rule mamba2_scan gated_norm \
        gated_pool multi_query_attention hyper_connection encoder_attention \
        --passes 'attention/bidirectional/*'
done

(($#)) || TRITON_INTERPRET=1 "$python" -m pytest tests/gpu/lane_families.py
