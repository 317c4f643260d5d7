"""Requests, the scheduler, the block pool and the prefix cache. Imports no torch."""
