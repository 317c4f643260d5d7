# shellcheck shell=bash
# For the lanes that build the CPU kernels in their own way, into a copy of the package.
# shellcheck source=lanes/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"

sources=kernels_cpu/manyrail_kernels_cpu
package=$scratch/site/manyrail_kernels_cpu
mkdir -p "$package"
cp "$sources"/*.py "$package"
export PYTHONPATH=$scratch/site

compiler=${CXX:-g++}
headers=$("$python" -c "import sysconfig; print(sysconfig.get_path('include'))")

# build ISA FLAG...: with setup.py's flags and then these. A warning is an error.
build() {
    local flags objects
    flags=$("$python" -c "import setup; print(*setup.flags('$1'))")
    read -ra flags <<<"$flags -fPIC -Wall -Wextra -Werror"
    flags+=(-isystem "$headers" "${@:2}")
    objects=$(mktemp -d -p "$scratch")
    basename --suffix .cpp "$sources"/csrc/*.cpp |
        xargs -P "$(nproc)" -I @ "$compiler" "${flags[@]}" -c "$sources/csrc/@.cpp" -o "$objects/@.o"
    "$compiler" "${flags[@]}" -shared "$objects"/*.o -o "$package/_$1.abi3.so"
}

# check REPORT_NAME ISA ARGUMENT...: the kernels' own cases, through the lane's `launcher`.
# It is too slow for the large ones, which run only if named with --case.
check() {
    local report=$REPORTS/$1.json
    mkdir -p "$REPORTS"
    rm -f "$report"
    # shellcheck disable=SC2154
    "${launcher[@]}" conformance --platform cpu --no-large --json "$report" \
        --platform-option "cpu.isa=$2" --platform-option "cpu.threads=${THREADS:-3}" \
        --case ops --case attention --case recurrent --case sampler "${@:3}"
    require "$1" --no-fallback
}
