PYTHON ?= python3
VENV := .venv
PY := $(VENV)/bin/python
# A command to run the others through, such as a network sandbox. Installs run outside it.
WRAP ?=
ARGS ?=

.PHONY: install train test lint bench mlflow-ui

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PY) -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(VENV)/.bench: $(VENV)/.installed
	$(PY) -m pip install --quiet --constraint constraints.txt --editable '.[bench]'
	touch $@

train: install
	$(WRAP) $(PY) -m rlops.launch env=batched parallel=workers $(ARGS)

test: install
	$(WRAP) $(PY) -m pytest -m 'not cluster' $(ARGS)

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: $(VENV)/.bench
	$(WRAP) $(PY) -m benchmarks $(ARGS)

mlflow-ui: install
	$(WRAP) $(PY) -m rlops.tracking ui $(ARGS)
