"""Saving, resuming and distributing any callable's work."""
