"""Tool calls and reasoning: into the prompt, into the grammar, and out of the reply."""
