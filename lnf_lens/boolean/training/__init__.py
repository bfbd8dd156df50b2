"""Training many one-layer models at once."""
