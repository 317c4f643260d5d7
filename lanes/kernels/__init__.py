"""What the lanes need to build the CPU kernels in other ways, and to run them."""
