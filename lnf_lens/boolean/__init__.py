"""Boolean functions in a one-layer transformer."""
