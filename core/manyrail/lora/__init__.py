"""The import paths under `vllm.lora`. They only export."""
