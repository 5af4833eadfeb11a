PYTHON ?= python3
BIN := .venv/bin

.PHONY: run quick test lint

run: .venv/installed
	$(BIN)/cross-learning fit --name example-$$$$ && $(BIN)/cross-learning test --name example-$$$$ --ckpt_path last

quick: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadgroup -m "not slow"

test: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadgroup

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
