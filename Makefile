PYTHON ?= python3
BIN := .venv/bin

.PHONY: run quick test test-cluster test-benchmarks lint slurm gpu

run: .venv/installed
	$(BIN)/cross-learning demo

quick: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadgroup -m "not slow"

test: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadgroup --ignore tests/training/cluster --ignore tests/benchmarks

test-cluster: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadgroup tests/training/cluster

test-benchmarks: .venv/installed-dev
	$(BIN)/pytest -q -n 2 tests/benchmarks

slurm: .venv/installed-dev
	bash tests/training/cluster/slurm.sh $(BIN)/pytest -q -m slurm

gpu: .venv/installed-dev
	$(BIN)/python -m benchmarks.gpu

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[dev]"
	touch $@ .venv/installed
