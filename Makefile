# Each target sets up what it needs in .venv. To choose torch: make test TORCH=torch==2.13.0
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo lab test lint

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/python examples/run.py examples/quickstart.ipynb

lab: $(READY)
	$(BIN)/jupyter lab examples/quickstart.ipynb

test: $(READY)
	$(BIN)/python -m pytest

node_modules: package.json
	npm install --silent
	touch $@

lint: $(READY) node_modules
	npx biome ci --error-on-warnings
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
