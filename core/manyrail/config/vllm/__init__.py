"""What becomes of the flags and variables that vLLM has and Manyrail does not."""
