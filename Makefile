# Every target sets up what it needs in $(VENV). ARGS goes to pytest or to the benchmarks.
PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest
SPREAD := --numprocesses auto --maxprocesses 8
PLUGINS := $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))
PLUGIN_TEST_NEEDS := $(wildcard plugins/*/requirements-test.txt)
CUDA := tests/cuda plugins/cuda/src
OPENCL := tests/opencl plugins/opencl/src
NO_DEVICE := tests core/src $(filter-out $(CUDA) $(OPENCL),$(PLUGINS:=/src)) --ignore tests/cuda --ignore tests/opencl
OLDEST := numpy==2.2.5 pluggy==1.5.0 ml_dtypes==0.5.0 mpmath==1.3.0 llvmlite==0.45.1
has = $(addprefix $(VENV)/.has-,$(1))

.PHONY: demo examples test test-slow test-cuda test-opencl test-interop test-install test-oldest test-full lint wheels bench clean
.NOTPARALLEL:

demo: $(call has,phloem demo)
	$(BIN)/python examples/digits.py

# Only installs. Then run, say, $(BIN)/python examples/gpt2.py "Once upon a time"
examples: $(call has,phloem examples)

test: $(call has,phloem test)
	$(PYTEST) $(SPREAD) -m "not (slow or full or interop or install)" --ignore tests/interop $(NO_DEVICE) $(ARGS)

test-slow: $(call has,phloem test)
	$(PYTEST) $(SPREAD) -m "slow and not full" --ignore tests/interop $(NO_DEVICE) $(ARGS)

# Needs no GPU, but Linux, g++ and over a gigabyte of NVIDIA's libraries.
test-cuda: $(call has,phloem test plugin-tests)
	$(PYTEST) $(SPREAD) -m "not (full or interop)" $(CUDA) $(ARGS)

# Needs an OpenCL device, such as PoCL's CPU. With none it skips, or fails if PHLOEM_TEST_OPENCL is set.
test-opencl: $(call has,phloem test)
	$(PYTEST) $(SPREAD) -m "not full" $(OPENCL) $(ARGS)

test-interop: $(call has,phloem test interop)
	$(PYTEST) -m "interop and not full" $(NO_DEVICE) $(ARGS)

test-install: $(call has,phloem test)
	$(PYTEST) tests/install $(ARGS)

test-oldest:
	$(PYTHON) -m venv $(VENV)-oldest
	$(VENV)-oldest/bin/python -m pip install --quiet $(OLDEST) pytest hypothesis scipy mypy $(addprefix --editable ./,core plugins/native plugins/simd)
	$(VENV)-oldest/bin/python -m pytest -m "not full" tests/core tests/simd tests/robustness $(ARGS)

test-full: $(call has,phloem test plugin-tests bench models)
	$(PYTEST) $(ARGS)

lint: $(call has,phloem test plugin-tests lint)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Each wheel is built from its sdist, which is what keeps this checkout's path out of it.
wheels: $(call has,wheels)
	rm -rf dist
	for project in . core $(PLUGINS); do $(BIN)/python -m build --outdir dist $$project || exit; done

bench: $(call has,phloem bench)
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV) $(VENV)-oldest dist

$(VENV)/.has-pip: constraints.txt
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("phloem needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --upgrade pip
	touch $@

$(VENV)/.has-phloem: $(VENV)/.has-pip $(addsuffix /pyproject.toml,core $(PLUGINS))
	$(INSTALL) --editable "./core[bfloat16,check]" $(addprefix --editable ./,$(PLUGINS))
	touch $@

$(VENV)/.has-plugin-tests: $(VENV)/.has-phloem $(PLUGIN_TEST_NEEDS)
	$(if $(PLUGIN_TEST_NEEDS),$(INSTALL) $(addprefix --requirement ,$(PLUGIN_TEST_NEEDS)))
	touch $@

# The rest are dependency groups of pyproject.toml.
$(VENV)/.has-%: $(VENV)/.has-pip pyproject.toml
	$(INSTALL) --group $*
	touch $@
