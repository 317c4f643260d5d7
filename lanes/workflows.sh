#!/usr/bin/env bash
# Checks our workflow, those that new plugins get, and these scripts.
# shellcheck source=lanes/common.sh
source "$(dirname "$0")/common.sh"

tools=.venv-actionlint
PATH=$PWD/$tools/bin:$PATH
if ! command -v actionlint >/dev/null || ! command -v shellcheck >/dev/null; then
    if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
        echo "Install actionlint and shellcheck, or micromamba to fetch them." >&2
        exit 1
    fi
    "$conda" create --quiet --yes --prefix "$PWD/$tools" --override-channels --channel conda-forge \
        actionlint shellcheck
fi

"$python" -m manyrail plugin new example --folder "$scratch/example" >/dev/null
actionlint .github/workflows/*.yml
# Only in a repository does actionlint check a call against the workflow that it calls.
(cd "$scratch/example" && git init --quiet && actionlint)
shellcheck lanes/*.sh lanes/kernels/*.sh .ci/run
