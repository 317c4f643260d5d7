#!/usr/bin/env bash
# The OpenVINO plugin: the guard for platforms that supply the whole model. It downloads SmolLM2-135M-Instruct,
# and runs only the quick cases unless FULL is set.
# shellcheck source=lanes/common.sh
source "$(dirname "$0")/common.sh"
install_plugin openvino
# Without its dependencies, which are numpy and the converter's telemetry.
"$python" -m pip install --quiet --no-deps --no-compile --constraint constraints.txt \
    --target "$scratch/site" openvino
scope=(--quick)
[[ -z ${FULL:-} ]] || scope=()
conform openvino --platform openvino --case contract --case sampler --case engine "${scope[@]}" "$@"
require openvino --passes 'engine/'{oracle,batched,chunked,cached,preempted}'/*'
"$python" -m pytest plugins/openvino/tests
