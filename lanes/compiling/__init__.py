"""Builds the GPU kernels without a GPU, and checks what the compilers made of them."""
