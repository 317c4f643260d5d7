"""The import paths under `vllm.v1.engine`. They only export."""
