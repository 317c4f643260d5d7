"""Reads GGUF files. Only `weights` imports torch."""
