# Every path is relative, so the checkout may live in a folder with spaces in its name.
PYTHON ?= python3
CONFIG ?= volo.yaml
PLAN ?= nightly.yaml
BIN := .venv/bin
GPU_EXTRA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo ,tensorrt)
INSTALL = $(BIN)/python -m pip install --constraint constraints.txt --editable
# A name that is not a file here is looked up in configs/.
find = "$$(test -f "$(1)" && echo "$(1)" || echo "configs/$(1)")"

.PHONY: deploy nightly setup lint test test-gpu

deploy: .venv/.runtime
	@$(BIN)/enginesmith deploy $(call find,$(CONFIG)) $(ARGS)

nightly: .venv/.runtime
	@$(BIN)/enginesmith nightly $(call find,$(PLAN)) $(ARGS)

setup: .venv/.development

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint .venv/.tools
	$(BIN)/python -m pytest -q -n 2 --dist worksteal $(ARGS)

test-gpu: setup
	$(BIN)/python -m pytest -m gpu -rs $(ARGS)

# Each stamp is written last, so an interrupted step runs again.
.venv/.created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON=")'
	$(PYTHON) -m venv .venv
	@touch $@

.venv/.runtime: .venv/.created pyproject.toml constraints.txt
	$(INSTALL) ".$(if $(GPU_EXTRA),[tensorrt])"
	@touch $@

.venv/.development: .venv/.created pyproject.toml constraints.txt
	$(INSTALL) ".[dev,hf,ray$(GPU_EXTRA)]"
	@touch .venv/.runtime $@

# Outside judges of what we write. The tests that need one skip, and say so, where it cannot be had.
.venv/.tools: .venv/.created
	-$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .venv/tools tritonclient
	-! command -v micromamba || micromamba create -q -y -p .venv/tools/actionlint -c conda-forge actionlint
	-command -v chromium || test "$$(id -u)" != 0 || (apt-get update -qq && apt-get install -qq -y chromium >/dev/null)
	@touch $@
