PYTHON ?= python3
BIN := .venv/bin

.PHONY: run quick test test-cluster test-benchmarks test-lowest lint slurm gpu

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

test-lowest: .venv-lowest/installed
	.venv-lowest/bin/pytest -q -n 2 --dist loadgroup --ignore tests/training/cluster --ignore tests/benchmarks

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

# The lowest version of each dependency that pyproject.toml allows. pip cannot choose those, and uv can.
.venv-lowest/installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	.venv-lowest/bin/pip install -q uv
	.venv-lowest/bin/uv pip install -q --python .venv-lowest --system-certs --resolution lowest-direct -e ".[test]"
	touch $@
