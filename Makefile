PYTHON ?= python3
BIN := .venv/bin
PARALLEL := --numprocesses 2 --dist loadfile --no-loadscope-reorder
PYTEST := $(BIN)/pytest $(PARALLEL)
# Modules are compiled when first used, which is far quicker than all at install, and must be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-all test-oldest test-newest lint docs bench

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/multiswag run demo --out runs/demo

test: install
	$(PYTEST) -m "not slow"

test-all: install
	$(PYTEST)

# The ends of the ranges in pyproject.toml, each in a fresh environment. These need uv.
test-oldest: VERSION := 3.11
# Ray's newest virtualenv would raise filelock and packaging above their bounds.
test-oldest: RESOLUTION := lowest-direct "virtualenv>=20.26"
test-newest: VERSION := 3.14
test-newest: RESOLUTION := highest
test-oldest test-newest: test-%:
	uv venv --quiet --clear --python $(VERSION) .venv-$*
	uv pip install --quiet --python .venv-$* --resolution $(RESOLUTION) --editable ".[dev,gcs]"
	.venv-$*/bin/pytest $(PARALLEL) -m "not slow"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports

# Writes build/site, and fails on a broken link or anchor.
docs: .venv/docs-installed
	$(BIN)/mkdocs build

.venv/docs-installed: .venv/installed
	$(BIN)/pip install --quiet --no-compile --editable ".[docs]"
	touch $@

# CIFAR=FOLDER adds the check of the NLL.
bench: install .venv-rival/installed
	$(BIN)/python -m benchmarks.speed --rival .venv-rival/bin/python $(if $(CIFAR),--cifar "$(CIFAR)")

# With the same PyTorch.
.venv-rival/installed: .venv/installed
	$(PYTHON) -m venv .venv-rival
	.venv-rival/bin/pip install --quiet "torch-uncertainty[cpu]>=0.13,<0.14" \
		$$($(BIN)/pip freeze | grep -E '^torch(vision)?==')
	touch $@
