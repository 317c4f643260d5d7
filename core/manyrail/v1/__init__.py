"""The import paths under `vllm.v1`. They only export."""
