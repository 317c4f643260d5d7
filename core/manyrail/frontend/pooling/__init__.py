"""Embedding, scoring and classification: from texts to engine requests, and vectors to outputs."""
