PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup demo test replicate lint

setup: $(READY)

demo: $(READY)
	$(BIN)/python scripts/ablate_heads.py

test: $(READY)
	$(BIN)/python -m pytest -n 2 --dist loadfile

replicate: $(READY)
	$(BIN)/python -m pytest -m replicate

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dask,dev]"
	touch $@
