"""The conformance suite: what a platform gets right, gets wrong, and leaves to the fallback."""
