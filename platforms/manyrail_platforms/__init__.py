"""The built-in platforms. Each uses only the contract that a third party gets."""
