"""The host's time for one decode step, on a GPU that does nothing."""
