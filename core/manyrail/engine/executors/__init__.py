"""Where the ranks of an engine run: in its own process, in children, or on a Ray cluster."""
