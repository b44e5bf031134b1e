PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
EXTRA ?=
PYTEST_ARGS ?=

.PHONY: demo test lint

demo: $(VENV)/.installed
	$(VENV)/bin/opir demo

test: $(VENV)/.installed
	$(VENV)/bin/pytest -q -n auto --maxprocesses 16 --dist worksteal $(PYTEST_ARGS)

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q "$(TORCH)" $(EXTRA) -e ".[dev]"
	touch $@
