#!/usr/bin/env bash
# Cross-compiles the NEON kernels, and runs them under qemu-user. Needs Debian, for its arm64 Python.
# Arguments replace --quick.
# shellcheck source=lanes/kernels/common.sh
source "$(dirname "$0")/kernels/common.sh"

need g++-aarch64-linux-gnu qemu-user
cache=$(realpath --canonicalize-missing "${NEON_CACHE:-.venv-neon}")
root=$cache/root

# With lists of its own, so that the system's apt never hears of arm64.
fetch_python() {
    local state=$scratch/apt
    mkdir -p "$state"/{lists,archives}/partial
    touch "$state/status"
    local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
        -o "Dir::State=$state" -o "Dir::State::status=$state/status" -o "Dir::Cache=$state"
        -o "APT::Sandbox::User=$(id -un)" -o Debug::NoLocking=1)
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends python3 libpython3-dev libgomp1 libstdc++6
    for archive in "$state"/archives/*.deb; do dpkg --extract "$archive" "$root"; done
}

# Only the packages with compiled code; the rest are the host's. Later torches for Arm bring CUDA.
wheels=(torch==2.9.1 markupsafe msgspec numpy pillow psutil pydantic_core safetensors tokenizers)

fetch_wheel() {
    grep -v '^torch==' constraints.txt >"$scratch/constraints.txt"
    "$python" -m pip install --quiet --no-deps --upgrade --target "$cache/site" \
        --constraint "$scratch/constraints.txt" --python-version "$version" --only-binary :all: \
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 "$1"
}

mkdir -p "$cache"
[[ -e $cache/has-python ]] || { fetch_python; touch "$cache/has-python"; }
version=$(readlink "$root/usr/bin/python3")
version=${version#python}
for wheel in "${wheels[@]}"; do
    [[ -e $cache/has-$wheel ]] || { fetch_wheel "$wheel"; touch "$cache/has-$wheel"; }
done

compiler=aarch64-linux-gnu-g++
headers=$root/usr/include/python$version
build neon -idirafter "$root/usr/include"
build portable -idirafter "$root/usr/include" -O0 # here it only asks what the processor runs

host=$("$python" -c "import sysconfig; print(sysconfig.get_path('purelib'))")
# Neoverse N1 has just what the build asks for, so a later instruction would trap.
launcher=(env PYTHONPATH="$PYTHONPATH:$cache/site:core:platforms:conformance:$host"
    qemu-aarch64 -cpu neoverse-n1 -L "$root" "$root/usr/bin/python3" -m lanes.kernels.emulated)
check cpu-neon-emulated neon "${@:---quick}"
