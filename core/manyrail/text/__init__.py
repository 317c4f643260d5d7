"""Between text and token ids. Imports no torch."""
