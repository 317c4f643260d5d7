"""Decoders, written only against the sdk's ops."""
