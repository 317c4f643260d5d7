"""Measurements beside a peer. `make bench` and the `make bench-*` targets run them."""
