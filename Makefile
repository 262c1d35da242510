PYTHON ?= python3
BIN := .venv/bin

.PHONY: compare test lint bench

compare: .venv/.product
	@$(BIN)/brokerlab compare $(ARGS)

test: .venv/.dev
	$(BIN)/pytest -n 3 $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/pytest tests/benchmarks --benchmark-enable --benchmark-autosave $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "brokerlab needs Python 3.11 or newer: try make PYTHON=python3.11")'
	@$(PYTHON) -m venv .venv >&2

.venv/.product: pyproject.toml | $(BIN)/pip
	@echo "Installing brokerlab into .venv" >&2
	@$(BIN)/pip install --quiet --editable . >&2
	@touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	@echo "Installing brokerlab and its test tools into .venv" >&2
	@$(BIN)/pip install --quiet --editable '.[dev]' >&2
	@touch $@ .venv/.product
