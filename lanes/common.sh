# shellcheck shell=bash
# What the lanes share. VENV is the environment to run in; REPORTS is where the reports go.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

VENV=${VENV:-.venv}
REPORTS=${REPORTS:-reports}
python=$VENV/bin/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# need PACKAGE...: from Debian.
need() {
    dpkg --status "$@" &>/dev/null && return
    if ((EUID)); then
        echo "This lane needs: sudo apt-get install $*" >&2
        exit 1
    fi
    apt-get update -qq
    apt-get install -qq --no-install-recommends "$@"
}

# without_network COMMAND...: runs it in a network namespace that has only its own loopback.
without_network() {
    PATH=$PATH:/usr/sbin:/sbin
    command -v ip >/dev/null || need iproute2
    command -v unshare nsenter >/dev/null || need util-linux

    # With process ids of its own, nothing that is started inside can outlive the lane.
    local isolated=(unshare --net --pid --fork --kill-child --mount-proc)
    ((EUID == 0)) || isolated+=(--user --map-root-user)
    if ! "${isolated[@]}" true; then
        echo "This lane needs network namespaces: run it as root, or allow user namespaces." >&2
        exit 1
    fi
    # The shell stays, as the process that reaps orphans.
    "${isolated[@]}" bash -c 'ip link set lo up && "$@"; exit' - "$@"
}

# conform REPORT_NAME ARGUMENT...
conform() {
    local report=$REPORTS/$1
    shift
    mkdir -p "$REPORTS"
    rm -f "$report".{json,xml,html}
    "$python" -m manyrail conformance "$@" \
        --json "$report.json" --junit "$report.xml" --html "$report.html"
}

# require REPORT_NAME CONDITION...: what a lane asks for beyond a pass.
require() {
    "$python" lanes/require.py "$REPORTS/$1.json" "${@:2}"
}

# Installs plugins/NAME for this lane alone. pip builds in the folder that it is given, hence the copy.
install_plugin() {
    cp -r "plugins/$1" "$scratch/$1"
    "$python" -m pip install --quiet --no-deps --target "$scratch/site" "$scratch/$1"
    export PYTHONPATH=$scratch/site
}
