"""The linear-fractional normal form: read from a model, and built back into one."""
