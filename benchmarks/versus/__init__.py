"""Manyrail beside other CPU servers, and beside the limits of the machine: `make bench`."""
