# Each target makes the virtual environment that it needs. To use your own: make test VENV=/path/to/it
VENV ?= .venv
PYTHON := $(VENV)/bin/python

.PHONY: demo test lint

demo: $(VENV)/.tilewright
	$(VENV)/bin/tilewright demo

# The large tests need the GPU's memory to themselves.
test: $(VENV)/.tilewright
	$(PYTHON) -m pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal -m "not large"
	$(PYTHON) -m pytest -q -m large

lint: $(VENV)/.tilewright
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy

$(PYTHON):
	python3 -m venv $(VENV)

$(VENV)/.tilewright: pyproject.toml | $(PYTHON)
	$(PYTHON) -m pip install --quiet --editable ".[dev]"
	touch $@
