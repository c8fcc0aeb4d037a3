# Each target sets up what it needs in .venv. To choose torch: make test TORCH=torch==2.13.0
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch
BIN := $(VENV)/bin
READY := $(VENV)/.ready

TESTS ?=
# For test-architectures. None means all.
ARCHITECTURES ?=
# Two files at a time, in the order that tests/conftest.py gives: the longest first.
PARALLEL ?= -n 2 --dist loadfile --no-loadscope-reorder
NEWEST_PYTHON ?= 3.15
MATRIX ?= .matrix
# A version for uv to find or download, or a path.
COLAB_PYTHON ?= 3.13
KAGGLE_PYTHON ?= 3.12

# The simulated GPUs need a CUDA 13 build of torch, which gets an environment of its own.
CUDA_TORCH ?= torch==2.14.1
CUDA_VENV ?= .venv-cuda
SIMULATED_GPUS ?= 2 4
# Names of files in tests/integration, such as "deaths repair". None means all.
NCCL_PARTS ?=

# For test-gpu. tests/gpu_run.py lists the parts. None means all.
GPU_PARTS ?=
GPU_MINUTES ?= 9
GPU_REPORT ?= build/gpu
BUNDLE ?= .bundle
BUNDLE_PYTHON ?= 3.12

.PHONY: demo lab wheel test test-quick test-hosted test-nccl test-architectures test-gpu test-matrix \
	test-nccl-blocking test-release simulator soak soak-nccl bundle bench lint

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/python examples/run.py examples/quickstart.ipynb

lab: $(READY)
	$(BIN)/jupyter lab examples/quickstart.ipynb

wheel:
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir dist .

test: $(READY)
	$(BIN)/python -m pytest $(PARALLEL) $(TESTS)

# The tests that start no ranks.
test-quick: $(READY)
	$(BIN)/python -m pytest --durations=0 --durations-min=2 tests/quick tests/contracts $(TESTS)

$(CUDA_VENV)/.ready: pyproject.toml
	test -x $(CUDA_VENV)/bin/python || $(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/python -m pip install --quiet "$(CUDA_TORCH)" --editable ".[test,simulator,architectures]"
	touch $@

# $(call files,NAMES) gives the integration tests with these names.
files = $(foreach name,$(1),$(or $(wildcard tests/integration/*/test_$(name).py),$(error No test_$(name).py)))

# The ignored files have no NCCL test, and import packages that the CUDA environment lacks.
ALL_NCCL := tests/contracts tests/integration \
	--ignore=tests/integration/views --ignore=tests/integration/cluster/test_lifecycle.py

# $(call on_simulator,PYTHON) runs the NCCL tests on each size of machine.
on_simulator = for gpus in $(SIMULATED_GPUS); do \
	$(1) -m pytest $(PARALLEL) -m nccl --simulated-gpus $$gpus $(TESTS) \
	$(or $(call files,$(NCCL_PARTS)),$(ALL_NCCL)) || exit; done

# The tests build it too, when they first need it.
simulator: $(CUDA_VENV)/.ready
	$(CUDA_VENV)/bin/python -c "from tests import simulator; simulator.build()"

test-nccl: $(CUDA_VENV)/.ready
	$(call on_simulator,$(CUDA_VENV)/bin/python)

# The tests of verdicts and deaths, while every CUDA call blocks behind a stuck collective.
test-nccl-blocking:
	SIMULATED_BLOCKING=1 $(MAKE) test-nccl SIMULATED_GPUS=2 NCCL_PARTS="verdicts deaths nccl_verdicts"

# The CUDA build of torch has a torchvision, which timm needs. This runs on the CPU.
test-architectures: $(CUDA_VENV)/.ready
	$(CUDA_VENV)/bin/python benchmarks/architectures.py $(ARCHITECTURES)

soak: $(READY)
	$(BIN)/python benchmarks/soak.py
	$(BIN)/python benchmarks/soak.py --background
	$(BIN)/python benchmarks/overnight.py
	$(BIN)/python benchmarks/weights.py --fsdp --backend gloo --ranks 2 3
	$(BIN)/python tests/drawn_programs.py 0 2800

soak-nccl: $(CUDA_VENV)/.ready
	$(CUDA_VENV)/bin/python -m tests.simulator 4 $(CUDA_VENV)/bin/python benchmarks/weights.py --ranks 2 4
	$(CUDA_VENV)/bin/python -m tests.simulator 4 $(CUDA_VENV)/bin/python benchmarks/weights.py --ranks 2 4 --fsdp
	$(CUDA_VENV)/bin/python -m tests.simulator 2 $(CUDA_VENV)/bin/python benchmarks/overnight.py

bundle:
	$(PYTHON) tests/bundle.py download $(BUNDLE) $(BUNDLE_PYTHON)

# Needs no network. It takes the bundle if there is one, else .venv, else what $(PYTHON) has.
test-gpu: GPU_PYTHON = $(if $(wildcard $(BUNDLE)),$(PYTHON),$(firstword $(wildcard $(BIN)/python) $(PYTHON)))
test-gpu:
	$(if $(wildcard $(BUNDLE)),$(GPU_PYTHON) tests/bundle.py install $(BUNDLE))
	PYTHONPATH="$(CURDIR)$(if $(wildcard $(BUNDLE)),:$(CURDIR)/build/bundled)$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(GPU_PYTHON) tests/gpu_run.py --parts $(GPU_PARTS) --minutes $(GPU_MINUTES) --folder "$(GPU_REPORT)" $(TESTS)

# What .ci/run leaves for a release: the long soaks, four GPUs and the other versions.
test-release: soak soak-nccl test-nccl-blocking test-architectures test-matrix
	$(MAKE) test-nccl SIMULATED_GPUS=4

test-matrix: test-colab test-kaggle test-sandbox test-oldest test-newest \
	test-nccl-colab test-nccl-oldest test-nccl-newest

# The packages of Colab or Kaggle, and our test tools. IPython brings jedi, which Colab lacks.
$(MATRIX)/colab/.ready: HOST_PYTHON = $(COLAB_PYTHON)
$(MATRIX)/colab/.ready: EXTRAS = test,simulator
$(MATRIX)/kaggle/.ready: HOST_PYTHON = $(KAGGLE_PYTHON)
$(MATRIX)/kaggle/.ready: EXTRAS = test
$(MATRIX)/%/.ready: tests/hosted/%.txt $(READY)
	$(BIN)/uv venv --quiet --allow-existing --python $(HOST_PYTHON) $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --requirement $< --editable ".[$(EXTRAS)]" \
		build "jupyterlab>=4" lightning mypy playwright
	test $* = kaggle || $(BIN)/uv pip uninstall --quiet --python $(@D) jedi
	touch $@

# $(call on_pins,HOST,WRAPPER) is pytest with that host's packages.
on_pins = PATH="$(abspath $(MATRIX)/$(1)/bin):$$PATH" $(2) python -m pytest --pins $(1)
SANDBOX := python tests/sandbox.py
HOSTED := tests/hosted/test_pip_install.py tests/hosted/test_areas.py tests/contracts/test_ipython.py \
	-m "not release"

test-colab test-kaggle: test-%: $(MATRIX)/%/.ready
	$(call on_pins,$*) $(PARALLEL) $(TESTS)

test-sandbox: $(MATRIX)/kaggle/.ready
	$(call on_pins,kaggle,$(SANDBOX)) tests/hosted/test_sandbox.py $(TESTS)

# The main job and a slice of each area: on Colab's packages, and on Kaggle's in the sandbox.
# The three parts are independent, so make -j runs them side by side.
test-hosted: hosted-colab hosted-kaggle test-sandbox

hosted-colab: $(MATRIX)/colab/.ready
	$(call on_pins,colab) tests/hosted/test_front_ends.py $(HOSTED) $(TESTS)

hosted-kaggle: $(MATRIX)/kaggle/.ready
	$(call on_pins,kaggle,$(SANDBOX)) $(HOSTED) $(TESTS)

test-nccl-colab: $(MATRIX)/colab/.ready
	$(call on_simulator,$(MATRIX)/colab/bin/python)

matrix-oldest: SETUP := --python 3.11
matrix-oldest: PINS := "torch==2.11.*" "ipykernel<7"
matrix-newest: SETUP := --python $(NEWEST_PYTHON)
matrix-newest: PINS := --upgrade-package torch torch "ipykernel>=7"
matrix-oldest matrix-newest: matrix-%: $(READY)
	$(BIN)/uv venv --quiet --allow-existing --seed $(SETUP) $(MATRIX)/$*
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(MATRIX)/$* $(PINS) --editable ".[dev,simulator]"

test-oldest test-newest: test-%: matrix-%
	PATH="$(abspath $(MATRIX)/$*/bin):$$PATH" python -m pytest $(PARALLEL) $(TESTS)

test-nccl-oldest test-nccl-newest: test-nccl-%: matrix-%
	$(call on_simulator,$(MATRIX)/$*/bin/python)

# jupyter-distributed goes into a folder of its own, since it takes over JupyterLab's kernels.
bench: $(READY)
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(VENV)/peers jupyter-distributed
	PYTHONPATH="$(abspath $(VENV)/peers)" $(BIN)/python benchmarks/peers.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/explorer.py
	$(BIN)/python benchmarks/compiles.py
	$(BIN)/python benchmarks/protection.py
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
