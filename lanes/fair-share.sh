#!/usr/bin/env bash
# The example scheduler and block pool, installed as a plugin.
# shellcheck source=lanes/common.sh
source "$(dirname "$0")/common.sh"

install_plugin fair_share
conform fair-share --platform cpu --scheduler-cls fair_share --block-pool-cls frequency \
    --case scheduling --case 'engine/*/llama/float32' --case contract/imports
require fair-share --passes 'scheduling/no_double_use/speculation' 'scheduling/same_tokens/engine'
"$python" -m pytest plugins/fair_share/tests
