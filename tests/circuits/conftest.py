import functools

import pytest

from support.circuit_oracle import CircuitOracle


@pytest.fixture(scope="session")
def oracle_of(tiny_folder):
    return functools.cache(lambda kind: CircuitOracle(tiny_folder(kind)))
