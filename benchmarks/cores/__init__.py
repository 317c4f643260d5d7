"""Traces the CPU kernels on many threads, and models a step on a machine with that many cores."""
