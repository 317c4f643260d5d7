"""Writes docs/reference.md from the sdk's docstrings and signatures."""
