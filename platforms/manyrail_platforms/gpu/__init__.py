"""What the `cuda`, `rocm` and `xpu` platforms have in common."""
