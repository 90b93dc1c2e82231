PYTHON ?= python3
BIN := .venv/bin
DEMO_BIN := .venv-demo/bin
JOBS ?= 2
PYTEST := $(BIN)/python -m pytest -q -p no:cacheprovider

# Keras picks its backend once per process, so the tests run as several processes.
SUITES := test-torch test-keras-tensorflow test-keras-jax test-keras-torch test-tf1 test-core \
	test-viewer test-numpy-path
FRAMEWORK_TESTS := torch lightning keras keras2 tf1 viewer

.PHONY: test lint bench demo $(SUITES)

test: .venv/ready
	$(MAKE) -j$(JOBS) --keep-going lint $(SUITES)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-core: .venv/ready
	$(PYTEST) $(FRAMEWORK_TESTS:%=--ignore=tests/%)

test-numpy-path: .venv/ready
	LAYERBOARD_KERNEL=numpy $(PYTEST) tests/core tests/torch/test_contract.py

test-torch: .venv/ready
	$(PYTEST) tests/torch tests/lightning

test-keras-tensorflow test-keras-jax test-keras-torch: test-keras-%: .venv/ready
	KERAS_BACKEND=$* $(PYTEST) tests/keras

test-tf1: .venv/ready
	TF_USE_LEGACY_KERAS=1 $(PYTEST) tests/tf1 tests/keras2

test-viewer: .venv/ready
	$(PYTEST) tests/viewer

.venv/ready: pyproject.toml setup.py constraints.txt $(wildcard core/layerboard/stats/_*.[ch])
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@
