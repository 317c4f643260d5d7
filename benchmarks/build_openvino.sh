#!/usr/bin/env bash
# Installs OpenVINO GenAI in an environment of its own, and exports a model for it at fp16 and int8.
#
# The exporter wants an older transformers than ours, and some torch: it borrows $PYTHON's.
#
# usage: build_openvino.sh FOLDER MODEL
set -euo pipefail

folder=$1 model=$2
python=${PYTHON:-python3}
peer=$folder/env/bin/python

site_packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
peer_pip() { "$python" -m pip --python "$peer" --quiet "$@"; }

if [ ! -f "$folder/env/.installed" ]; then
  "$python" -m venv --clear --without-pip "$folder/env"
  peer_pip install --no-compile "openvino-genai==2026.4.1.0" aiohttp \
    "nncf~=3.3" "transformers<5.6" "huggingface-hub<1.22" requests
  peer_pip install --no-compile --no-deps "optimum-intel==2.2.0" "optimum~=2.3.0"
  peer_pip uninstall --yes openvino-telemetry # or importing OpenVINO would report to its maker
  site_packages "$python" >"$(site_packages "$peer")/borrowed.pth" # searched after its own
  touch "$folder/env/.installed"
fi

for format in fp16 int8; do
  exported=$folder/$(basename "$model")-$format
  [ -d "$exported" ] && continue
  "$peer" -m optimum.commands.optimum_cli export openvino --model "$model" \
    --task text-generation-with-past --weight-format "$format" "$exported.part"
  mv "$exported.part" "$exported"
done
