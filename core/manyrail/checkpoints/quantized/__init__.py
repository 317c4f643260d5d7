"""Quantized weights: those that a checkpoint stores, and those made while it loads."""
