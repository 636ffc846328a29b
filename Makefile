PYTHON ?= python3
PYTHON312 ?= python3.12
VENV ?= .venv
BIN := $(VENV)/bin
NEWEST_PYTEST := $(VENV)-newest/bin/python -m pytest -q -n 2

.PHONY: demo test test-pods test-docs test-onnx test-trackers test-installed test-kernels test-compile test-newest lint

demo: $(VENV)/.installed
	$(BIN)/longseq demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2

test-pods: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 -m "pods and not slow"

test-docs: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 -m docs

# The onnx extra takes an older Orbax, so it has its own environment, which also tests checkpoints.
test-onnx: $(VENV)-onnx/.installed
	$(VENV)-onnx/bin/pytest -q -n 2 -m "not slow" tests/checkpoint/test_onnx.py \
		tests/stored/test_formats.py::test_stored_run_resumes_with_same_losses[run] \
		tests/train/test_hosts.py::test_killed_job_resumes_on_one_process

$(VENV)-onnx/.installed: setup.py
	$(PYTHON) -m venv $(VENV)-onnx
	$(VENV)-onnx/bin/pip install --quiet --editable '.[onnx]' pytest pytest-xdist
	touch $@

test-trackers: $(VENV)-trackers/.installed
	$(VENV)-trackers/bin/pytest -q -m trackers tests/train/test_trackers.py

$(VENV)-trackers/.installed: setup.py
	$(PYTHON) -m venv $(VENV)-trackers
	$(VENV)-trackers/bin/pip install --quiet --editable '.[wandb,mlflow]' pytest
	touch $@

# Tests the built wheel with the newest dependency versions that setup.py allows, without extras.
test-installed:
	$(PYTHON312) -m venv --clear $(VENV)-installed
	$(VENV)-installed/bin/pip install --quiet .
	PATH="$(abspath $(VENV)-installed/bin):$$PATH" bash tests/installed.sh

# The other targets run the oldest jax that setup.py allows. These three run the newest.
test-kernels: $(VENV)-newest/.installed
	CONTRACT_SMALL=1 $(NEWEST_PYTEST) -k gpu $(PYTEST_FLAGS) tests/kernels tests/attention/test_contract.py

test-compile: $(VENV)-newest/.installed
	JAX_DISABLE_MOST_OPTIMIZATIONS=0 $(NEWEST_PYTEST) -m "compile and not slow" $(PYTEST_FLAGS) tests/gpu

test-newest: $(VENV)-newest/.installed
	$(NEWEST_PYTEST) tests/stored tests/sharding/test_axes.py \
		tests/train/test_schemes.py::test_centroids_update_and_resume_is_exact

$(VENV)-newest/.installed: setup.py
	$(PYTHON312) -m venv $(VENV)-newest
	$(VENV)-newest/bin/pip install --quiet --editable '.[cuda]' pytest pytest-xdist
	touch $@

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.installed: setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

# PyTorch is the tests' reference implementation, pinned to the version used for the docs' figures.
$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[dev]' torch==2.13.0 jax==0.10.2
	touch $@
