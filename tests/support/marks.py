import pytest


def replicated(*values):
    """A slow case of a test, which `make replicate` runs."""
    return pytest.param(*values, marks=pytest.mark.replicate)
