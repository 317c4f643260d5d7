#!/usr/bin/env bash
# The simulated accelerator: the guard for what would otherwise break only on a GPU.
# shellcheck source=lanes/common.sh
source "$(dirname "$0")/common.sh"

install_plugin simulated
# Most large cases would only repeat the reference lane's, at several times the cost.
conform simulated-large --platform simulated --quick --case 'attention/large/*/float32-*'
conform simulated --platform simulated --no-large "$@"
require simulated --supplies attention sampler --but 'attention/'{sinks,sparse,shared_kv}'/*' \
    --passes 'attention/bidirectional/*'
"$python" -m pytest plugins/simulated/tests
