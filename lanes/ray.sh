#!/usr/bin/env bash
# A Ray cluster of two nodes, as two network namespaces. Ray calls outside addresses when it starts,
# so the tests run in a namespace of their own, and check each node for a way out before they start it.
# shellcheck source=lanes/common.sh
source "$(dirname "$0")/common.sh"

PATH=$PATH:/usr/sbin:/sbin
command -v ip >/dev/null || need iproute2
command -v unshare nsenter >/dev/null || need util-linux

# With process ids of its own, nothing that is started inside can outlive the lane.
isolated=(unshare --net --pid --fork --kill-child --mount-proc)
((EUID == 0)) || isolated+=(--user --map-root-user)
if ! "${isolated[@]}" true; then
    echo "This lane needs network namespaces: run it as root, or allow user namespaces." >&2
    exit 1
fi

RAY_AUTH_TOKEN=$("$python" -c "import secrets; print(secrets.token_hex())") # for this run's clusters
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_TMPDIR=$scratch

# The shell stays, as the process that reaps orphans.
"${isolated[@]}" bash -c '"$@"; exit' - "$python" -m pytest tests/parallel/lane_ray.py "$@"
