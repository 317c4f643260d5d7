"""Benchmarks: of any OpenAI-compatible server, and of the offline engine."""
