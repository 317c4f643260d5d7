#!/usr/bin/env bash
# Installs Manyrail as users do, from git by way of a wheel, and runs it from outside the checkout.
# It builds the last commit, so a file that was never added is noticed too.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"${PYTHON:-python3}" -m venv env
pip() { env/bin/python -m pip --quiet "$@" --constraint "$checkout/constraints.txt"; }

generates() {
  env/bin/manyrail generate HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?" \
    --chat --temperature 0 2>&1 | tee answer
  grep -qE 'on cpu \((amx|avx512_bf16|avx512|avx2|neon|portable),' answer
  grep -q Paris answer
}

# `pip install git+URL` is these two steps. Apart, they also show that the wheel is abi3.
pip wheel --no-deps --wheel-dir wheels "git+file://$checkout"
pip install --no-compile wheels/manyrail-*-abi3-*.whl
generates
env/bin/manyrail plugin new example # its templates are in the wheel
