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
