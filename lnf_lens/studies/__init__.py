"""Whole experiments, composed from the packages below."""
