# Any Python with venv: it only installs uv, which finds or downloads the version in .python-version.
PYTHON ?= python3
VENV ?= .venv
BIN_NAME := $(if $(filter Windows_NT,$(OS)),Scripts,bin)
BIN := $(VENV)/$(BIN_NAME)
UV := .uv/$(BIN_NAME)/uv
WORKERS ?= 2
TESTS ?=

.PHONY: demo test test-all lint tables bench docs

demo: $(VENV)/.has-base
	$(BIN)/oscmfh run configs/demo.yaml

# A test that needs an optional extra, real data or another program is skipped without it.
test: $(VENV)/.has-test
	$(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal $(TESTS)

# The same with every extra, including PyTorch. The tests then download 1.5 GB of models, once.
test-all: $(VENV)/.has-heic $(VENV)/.has-parquet $(VENV)/.has-safetensors test

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

tables: $(VENV)/.has-base
	$(BIN)/oscmfh tables

bench: $(VENV)/.has-bench
	$(BIN)/python -m scripts.bench time

# Generates the reference pages of docs/ from the code.
docs: $(VENV)/.has-base
	$(BIN)/python -m scripts.make_docs

$(UV):
	$(PYTHON) -m venv .uv
	.uv/$(BIN_NAME)/python -m pip install --quiet uv

$(VENV)/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --quiet --clear $(VENV)

# Each target installs the package with only the extra that it needs.
$(VENV)/.has-%: pyproject.toml constraints.txt $(VENV)/pyvenv.cfg | $(UV)
	$(UV) pip install --quiet --python $(VENV) --constraint constraints.txt \
		--editable '.$(if $(filter base,$*),,[$*])'
	touch $@
