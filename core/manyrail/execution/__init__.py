"""Runs step plans on a platform."""
