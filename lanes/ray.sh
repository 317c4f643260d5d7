#!/usr/bin/env bash
# A Ray cluster of two nodes, as two network namespaces. Ray calls outside addresses when it starts,
# so the tests run in a namespace of their own, and check each node for a way out before they start it.
# shellcheck source=lanes/common.sh
source "$(dirname "$0")/common.sh"

RAY_AUTH_TOKEN=$("$python" -c "import secrets; print(secrets.token_hex())") # for this run's clusters
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_TMPDIR=$scratch

without_network "$python" -m pytest tests/parallel/lane_ray.py "$@"
