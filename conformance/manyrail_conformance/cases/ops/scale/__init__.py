"""The `scale` cases: every op at the sizes of the largest models and the busiest servers."""
