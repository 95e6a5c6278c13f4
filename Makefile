# Each target sets up what it needs in .venv, at the versions in constraints.txt.
PYTHON ?= python3
SEED ?= 0
# PyPI's torch for Linux is a CUDA build of several GB. For the small CPU build, set this to the
# CPU index that PyTorch's install page gives.
TORCH_INDEX ?=

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-slow test-all check docs gpu floors install

demo: install
	$(BIN)/lease build halfcheetah-medium
	@$(BIN)/python -m lease_agents.improve --env-id LEASE-halfcheetah-medium --seed $(SEED) --minutes 1.5

test: .venv/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m "not slow"

# The tests that train at full length or install the package.
test-slow: .venv/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m slow

test-all: test test-slow

check: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the manual and the API reference into site/. A broken link or docstring fails it.
docs: .venv/.dev
	$(BIN)/mkdocs build --strict

# Checks the CUDA path against the eager one, then times it. Fails without a GPU.
gpu: .venv/.dev
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('No GPU was found.')"
	$(BIN)/python -m pytest tests/agents/test_acceleration.py tests/envs/test_envs.py
	$(BIN)/python -m benchmarks.speed --device cuda

# Tests with every direct dependency at the lowest version that pyproject.toml allows.
floors: .venv/.dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-floors
	$(BIN)/python -c "import re; print(*re.findall(r'\"([\w-]+(?:\[\S+\])?>=[\d.]+)', open('pyproject.toml').read()), sep='\n')" \
		| sed 's/>=/==/' > .venv-floors/floors.txt
	$(BIN)/uv pip install --quiet --python .venv-floors pip --editable ".[dev]" -r .venv-floors/floors.txt
	.venv-floors/bin/python -m pytest --numprocesses 2 --dist worksteal

install: .venv/.base

.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) torch $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX))
	$(INSTALL) --editable ".[label,report]"
	touch $@

.venv/.dev: .venv/.base
	$(INSTALL) uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable ".[dev]"
	touch $@
