# Every path is relative, so the checkout may live in a folder with spaces in its name.
PYTHON ?= python3
CONFIG ?= volo.yaml
PLAN ?= nightly.yaml
BIN := .venv/bin
# The wheels follow the NVIDIA driver, unless CUDA is 12 or 13. With ISOLATED=1, .venv borrows no torch or TensorRT.
INSTALL = $(BIN)/python scripts/bootstrap.py --editable $(if $(filter 12 13,$(CUDA)),--cuda $(CUDA))
# A name that is not a file here is looked up in configs/.
find = "$$(test -f "$(1)" && echo "$(1)" || echo "configs/$(1)")"

.PHONY: deploy nightly serving setup lint test test-gpu

deploy: .venv/.runtime
	@$(BIN)/enginesmith deploy $(call find,$(CONFIG)) $(ARGS)

nightly: .venv/.runtime
	@$(BIN)/enginesmith nightly $(call find,$(PLAN)) $(ARGS)

serving: .venv/.created
	$(INSTALL) --serving $(RUNTIMES)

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
	$(PYTHON) scripts/bootstrap.py --create .venv $(if $(ISOLATED),--isolated)
	@touch $@

.venv/.runtime: .venv/.created pyproject.toml constraints.txt
	$(INSTALL)
	@touch $@

.venv/.development: .venv/.created pyproject.toml constraints.txt
	$(INSTALL) --extras dev hf ray
	@touch .venv/.runtime $@

# Outside judges of what we write. The tests that need one skip, and say so, where it cannot be had.
.venv/.tools: .venv/.created
	-$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .venv/tools tritonclient
	-$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .venv/tools/peers \
		ultralytics==8.4.190 opencv-python-headless sentence-transformers==6.3.0
	-! command -v micromamba || micromamba create -q -y -p .venv/tools/actionlint -c conda-forge actionlint
	-command -v chromium || test "$$(id -u)" != 0 || (apt-get update -qq && apt-get install -qq -y chromium >/dev/null)
	@touch $@
