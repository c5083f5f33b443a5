# Each target sets up the virtual environment that it needs. To use an interpreter that already has
# Tilewright and the tools, and install nothing: make test PYTHON=python3
VENV ?= .venv
ifndef PYTHON
PYTHON := $(VENV)/bin/python
FOR_USE := $(VENV)/.tilewright
FOR_DEVELOPMENT := $(VENV)/.tilewright-dev
endif
PYTEST := $(PYTHON) -m pytest -q
PARALLEL := --numprocesses auto --dist worksteal
ON_GPU := --require-gpu -rfEs --maxprocesses 16

.PHONY: demo lint test test-archs test-gpu test-gpu-kda test-gpu-suite test-gpu-large test-gpu-memcheck test-live
.NOTPARALLEL:

demo: $(FOR_USE)
	$(PYTHON) -m tilewright demo

lint: $(FOR_DEVELOPMENT)
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy

test: $(FOR_DEVELOPMENT)
	$(PYTEST) $(PARALLEL) --maxprocesses 8 -m "not large and not live and not more_archs"

test-archs: $(FOR_DEVELOPMENT)
	$(PYTEST) $(PARALLEL) --maxprocesses 8 -m more_archs

# What a change to a kernel must pass. Each part ends with its counts, and the reason for every skip.
test-gpu: test-gpu-kda test-gpu-suite test-gpu-large test-gpu-memcheck

test-gpu-kda: $(FOR_DEVELOPMENT)
	$(PYTEST) $(ON_GPU) $(PARALLEL) -m "not large and not live" tests/kda

test-gpu-suite: $(FOR_DEVELOPMENT)
	$(PYTEST) $(ON_GPU) $(PARALLEL) -m "not large and not live" --ignore tests/kda

# These need the GPU's memory to themselves.
test-gpu-large: $(FOR_DEVELOPMENT)
	$(PYTEST) $(ON_GPU) -m large

# Without PyTorch's caching, each tensor has an allocation, and so bounds, of its own.
test-gpu-memcheck: $(FOR_DEVELOPMENT)
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --error-exitcode 9 \
	  --target-processes all --kernel-name 'regex=^(kda|linear|moe|conv|short_conv|rms_norm|snake|product_on)_' \
	  $(PYTEST) $(ON_GPU) $(PARALLEL) -m "memcheck and not torch"

# What a change to a plugin must pass. Name an interpreter that has the host: make test-live PYTHON=python3
test-live: $(FOR_DEVELOPMENT)
	$(PYTEST) --require-gpu -rfEs -m live

$(VENV)/bin/python:
	python3 -m venv $(VENV)

$(VENV)/.tilewright: pyproject.toml | $(VENV)/bin/python
	@echo "Installing Tilewright into $(VENV). PyTorch is a large download."
	$(VENV)/bin/python -m pip install --editable .
	@touch $@

$(VENV)/.tilewright-dev: pyproject.toml | $(VENV)/bin/python
	@echo "Installing Tilewright and its development tools into $(VENV). PyTorch is a large download."
	$(VENV)/bin/python -m pip install --editable ".[dev]"
	@touch $@
