PYTHON ?= python3
BIN := .venv/bin
OLDEST ?= .venv-oldest
DEMO_BIN := .venv-demo/bin
# The pins are for Python 3.11. On another, the demo takes the newest releases that fit.
DEMO_PINS = $(shell $(PYTHON) -c 'import sys; print("-c constraints.txt" * (sys.version_info[:2] == (3, 11)))')
JOBS ?= 2
PYTEST := $(BIN)/python -m pytest -q -p no:cacheprovider

# Keras picks its backend once per process, so the tests run as several processes.
SUITES := test-torch test-keras-tensorflow test-keras-jax test-keras-torch test-lightning test-tf1 \
	test-tensorflow test-jax \
	test-transformers test-viewer test-faults test-packaging test-interop test-devices test-triton test-diagnosis test-core test-fixtures test-numpy-path

.PHONY: test test-oldest test-gpu lint bench browsers demo $(SUITES)

test: .venv/ready
	$(MAKE) -j$(JOBS) --keep-going --no-print-directory lint $(SUITES)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@# import-linter reads one folder per package, so the two source roots are joined for it.
	joined=$$(mktemp -d) && trap 'rm -r $$joined' EXIT && cp -r core/layerboard integrations/layerboard $$joined \
		&& cd $$joined && $(CURDIR)/$(BIN)/lint-imports --no-cache $(CURDIR)/pyproject.toml

$(addprefix test-,core devices diagnosis faults fixtures jax lightning interop packaging torch transformers triton): test-%: .venv/ready
	$(PYTEST) tests/$*

test-viewer: browsers
	$(PYTEST) tests/viewer

# Fetches Chromium or Firefox into .browser, if it is missing.
browsers: .venv/ready
	$(BIN)/python -m tests.viewer.fetch_browsers

test-gpu: .venv/ready
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or \
		sys.exit(f"make test-gpu needs a CUDA GPU, and torch {torch.__version__} sees none.")'
	$(PYTEST) tests/triton
	TF_FORCE_GPU_ALLOW_GROWTH=true XLA_PYTHON_CLIENT_PREALLOCATE=false \
		$(PYTEST) -m gpu tests/devices tests/torch

test-numpy-path: .venv/ready
	LAYERBOARD_KERNEL=numpy $(PYTEST) tests/core tests/torch/test_contract.py

test-keras-tensorflow test-keras-jax test-keras-torch: test-keras-%: .venv/ready
	KERAS_BACKEND=$* $(PYTEST) tests/keras

test-tensorflow: .venv/ready
	KERAS_BACKEND=tensorflow $(PYTEST) tests/tensorflow

test-tf1: .venv/ready
	TF_USE_LEGACY_KERAS=1 $(PYTEST) tests/tf1 tests/keras2

# Outside CI, as it downloads 3 GB. Run it after changing a lower bound.
test-oldest: PYTEST := $(OLDEST)/bin/python -m pytest -q -p no:cacheprovider --disable-warnings
test-oldest:
	test -d $(OLDEST) || python3.10 -m venv $(OLDEST)
	$(OLDEST)/bin/pip install -q -c constraints-oldest.txt pytest hypothesis \
		-e ".[keras,keras2,lightning,transformers,tf1,viewer,remote,pandas,video]"
	$(PYTEST) tests/core/test_sweeps.py tests/core/test_writer.py tests/interop/test_tensorboard.py
	@# This torch hides the loss function's inputs, which show that a NaN came from the data.
	$(PYTEST) tests/torch/test_contract.py tests/lightning/test_contract.py -k "not nan_loss_between"
	@# This Trainer sums micro-batches instead of averaging them, and pickles its checkpoints.
	TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1 $(PYTEST) tests/transformers/test_callback.py \
		--deselect "tests/transformers/test_callback.py::test_the_layers_are_true_and_at_the_trainers_steps[4]"
	KERAS_BACKEND=tensorflow $(PYTEST) tests/keras/test_contract.py
	@# That release's XLA does not overflow in float16, so no update is skipped.
	KERAS_BACKEND=tensorflow $(PYTEST) tests/tensorflow/test_contract.py -k "not (TestXla and skipped)"
	TF_USE_LEGACY_KERAS=1 $(PYTEST) tests/tf1/test_contract.py tests/keras2/test_contract.py \
		tests/keras2/test_stock.py

bench: browsers
	$(BIN)/pip install -q -c constraints.txt -e ".[bench]"
	$(BIN)/python -m benchmarks $(PARTS)

demo: .venv-demo/ready
	KERAS_BACKEND=jax $(DEMO_BIN)/python examples/keras_mistakes.py
	$(DEMO_BIN)/layerboard show logs/mistakes

.venv-demo/ready: pyproject.toml constraints.txt
	test -d .venv-demo || $(PYTHON) -m venv .venv-demo
	$(DEMO_BIN)/pip install -q $(DEMO_PINS) -e ".[keras,viewer]" jax scikit-learn
	touch $@

.venv/ready: pyproject.toml setup.py constraints.txt $(wildcard core/layerboard/stats/_*.[ch])
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@
