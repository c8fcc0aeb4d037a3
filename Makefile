# Each target sets up what it needs in .venv. To choose torch: make test TORCH=torch==2.13.0
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch
BIN := $(VENV)/bin
READY := $(VENV)/.ready

TESTS ?=
# Two files at a time, since much of a test is waiting.
PARALLEL ?= -n 2 --dist loadfile
NEWEST_PYTHON ?= 3.15
MATRIX ?= .matrix

.PHONY: demo lab test test-gpu test-matrix test-oldest test-newest bench lint

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/python examples/run.py examples/quickstart.ipynb

lab: $(READY)
	$(BIN)/jupyter lab examples/quickstart.ipynb

test: $(READY)
	$(BIN)/python -m pytest $(PARALLEL) $(TESTS)

# Installs nothing, so that it runs offline: it takes .venv if there is one, and else $(PYTHON).
test-gpu:
	PYTHONPATH="$(CURDIR):$$PYTHONPATH" $(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m pytest -m gpu \
		$(patsubst %,tests/test_%.py,gpu verdicts repair deaths hints) $(TESTS)

test-matrix: test-oldest test-newest

test-oldest: SETUP := --python 3.11
test-oldest: PINS := "torch==2.11.*" "ipykernel<7"
test-newest: SETUP := --python $(NEWEST_PYTHON)
test-newest: PINS := --upgrade-package torch torch "ipykernel>=7"
test-oldest test-newest: test-%: $(READY)
	$(BIN)/uv venv --quiet --allow-existing --seed $(SETUP) $(MATRIX)/$*
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(MATRIX)/$* $(PINS) --editable ".[dev]"
	PATH="$(abspath $(MATRIX)/$*/bin):$$PATH" python -m pytest $(PARALLEL) $(TESTS)

# jupyter-distributed goes into a folder of its own, since it takes over JupyterLab's kernels.
bench: $(READY)
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(VENV)/peers jupyter-distributed
	PYTHONPATH="$(abspath $(VENV)/peers)" $(BIN)/python benchmarks/peers.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/explorer.py
	if [ $$(id -u) = 0 ]; then $(BIN)/python benchmarks/overlap.py; else echo "overlap.py needs root"; fi

node_modules: package.json
	npm install --silent
	touch $@

lint: $(READY) node_modules
	npx biome ci --error-on-warnings
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
