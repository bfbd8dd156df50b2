"""Text to tokens, answers and named positions."""
