#!/usr/bin/env bash
# The GPU platforms' kernels and launch code, emulated. It runs the small quick cases, or with FULL
# set all of them, in a shard for each of JOBS cores. Arguments choose other cases.
# shellcheck source=lanes/common.sh
source "$(dirname "$0")/common.sh"

# conform_in_shards REPORT_NAME ARGUMENT...
conform_in_shards() {
    local report=$REPORTS/$1 jobs=${JOBS:-$(getconf _NPROCESSORS_ONLN)} shards=() shard
    shift
    rm -f "$report".{json,xml,html}
    for ((shard = 1; shard <= jobs; shard++)); do
        shards+=("$scratch/$shard.json")
        rm -f "${shards[-1]}"
        OMP_NUM_THREADS=1 "$python" -m manyrail conformance "$@" \
            --shard "$shard/$jobs" --json "${shards[-1]}" >/dev/null &
    done
    wait # the merge fails if a case did, or if a shard left no report
    "$python" -m manyrail conformance merge "${shards[@]}" \
        --json "$report.json" --junit "$report.xml" --html "$report.html"
}

for platform in ${PLATFORMS:-cuda rocm xpu}; do
    emulator=("$platform-emulated" --platform "$platform" --emulate)
    if (($#)); then
        conform "${emulator[@]}" "$@"
    elif [[ -n ${FULL:-} ]]; then
        conform_in_shards "${emulator[@]}"
    else
        conform "${emulator[@]}" --quick --no-large
    fi
    require "$platform-emulated" --supplies attention sampler apply_penalties \
        latent_attention token_indexer block_indexer grouped_route batched_linear \
        causal_conv gated_delta_rule mamba2_scan gated_norm \
        gated_pool multi_query_attention hyper_connection encoder_attention \
        --passes 'attention/bidirectional/*'
done

(($#)) || "$python" -m pytest tests/gpu/lane_families.py
