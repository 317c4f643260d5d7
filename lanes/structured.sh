#!/usr/bin/env bash
# SmolLM2-135M-Instruct: 200 outputs under random JSON schemas, checked with jsonschema; and the
# openai client's parse() and a streamed tool round trip, against a real server.
# shellcheck source=lanes/common.sh
source "$(dirname "$0")/common.sh"

"$python" -m pytest tests/structured/lane_smollm.py \
    tests/server/test_chat.py::test_a_real_model_fills_in_a_pydantic_model \
    tests/server/test_chat.py::test_a_real_model_makes_a_streamed_call_and_uses_its_result "$@"
