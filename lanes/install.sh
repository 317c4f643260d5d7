#!/usr/bin/env bash
# Installs Manyrail as users do, from a wheel and from git, and runs it from outside the checkout.
# It builds the last commit, so a file that was never added is noticed too.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"$checkout/.venv/bin/python" -m venv env
pip() { env/bin/python -m pip --quiet "$@" --constraint "$checkout/constraints.txt"; }

generates() {
  env/bin/manyrail generate HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?" \
    --chat --temperature 0 2>&1 | tee answer
  grep -qE 'on cpu \((avx512_bf16|avx512|avx2|neon|portable),' answer
  grep -q Paris answer
}

pip install "git+file://$checkout"
generates

git clone --quiet "$checkout" clone
pip wheel --no-deps --wheel-dir wheels ./clone
pip install --force-reinstall --no-deps wheels/manyrail-*-abi3-*.whl
generates
env/bin/manyrail plugin new example # its templates are in the wheel
