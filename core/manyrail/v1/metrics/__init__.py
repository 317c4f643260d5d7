"""The import paths under `vllm.v1.metrics`. They only export."""
