PYTHON ?= python3
TORCH := torch==2.13.0
OLD_RELEASES := 4.57.6 5.17.0
PROCS ?= 1
BIN := .venv/bin

.PHONY: demo test lint test-matrix sweep check-install

demo: .venv/ready
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest -q -n 2

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The suite on the newest release of transformers and on each older one that is supported.
test-matrix: test $(OLD_RELEASES:%=build/venv-%/ready)
	set -e; for release in $(OLD_RELEASES); do build/venv-$$release/bin/pytest -q -n 2; done

# Every causal language model that transformers can build, against the oracle.
sweep: .venv/ready
	$(BIN)/python -m tests.sweep

check-install: .venv/ready
	$(BIN)/python tests/check_install.py

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(TORCH) -e '.[dev]'
	touch $@

build/venv-%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q $(TORCH) transformers==$* -e '.[dev]'
	touch $@
