"""Triton code that is the same on every GPU. Each vendor's package adds what is not."""
