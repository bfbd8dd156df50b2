"""DataFrames to figures and HTML."""
