"""Loading models, and all that differs between their classes."""
