"""Circuits: an estimate for every path, and the few paths that do the work."""
