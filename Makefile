PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
PEER := .venv-peer/bin
QLIB := .venv-qlib/bin
# Cached bytecode spares each process that a test starts from compiling the source.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n 2 --dist worksteal

.PHONY: docs demo test test-all lint bench

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed-dev
	$(PYTEST) -m "not slow"

test-all: .venv/installed-dev
	$(PYTEST)

docs: .venv/installed
	$(BIN)/python -m a3c_trader.settings.reference > docs/settings.md

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# PARTS chooses among the tables; see docs/benchmarks.md.
bench: .venv/installed-dev .venv-peer/installed .venv-qlib/installed
	$(BIN)/python -m benchmarks.run --peer $(PEER)/python --qlib $(QLIB)/python $(PARTS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: requirements.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	touch $@

.venv/installed-dev: requirements.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[dev]"
	touch $@ .venv/installed

# Qlib has no wheels past this Python.
.venv-qlib/installed: PYTHON = python3.12

.venv-%/installed: benchmarks/%-requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -r $<
	touch $@
