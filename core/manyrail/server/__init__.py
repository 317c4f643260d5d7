"""The OpenAI-compatible API, over HTTP and for batch files. Imports no torch."""
