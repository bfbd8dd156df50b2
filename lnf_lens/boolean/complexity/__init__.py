"""Proved bounds on the number of heads that a function needs. Nothing here imports torch until a model is asked for."""
