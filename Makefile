PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup run test lint bench bench-cluster

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Corral needs Python 3.11 or newer: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[worker,dev]'
	@touch $@

run: setup
	@exec $(BIN)/corral up $(ARGS)

test: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m benchmarks.control_plane $(ARGS)

bench-cluster: setup
	$(BIN)/python -m benchmarks.cluster scale
	$(BIN)/python -m benchmarks.cluster latency
	$(BIN)/python -m benchmarks.cluster chaos
