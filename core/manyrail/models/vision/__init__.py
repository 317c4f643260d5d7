"""Vision towers and their image processors, one file for each family."""
