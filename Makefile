PYTHON ?= python3
BIN := .venv/bin
# Empty takes the newest torch that installs.
TORCH ?= ==2.13.0
ENGINES := vllm==0.35.0 sglang==1.0.1

.PHONY: demo test lint test-engines

demo: .venv/.installed
	$(BIN)/commkit bench

test: .venv/.installed-dev
	$(BIN)/python -m pytest $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Each engine pins its own torch, so each gets an environment of several GB.
test-engines:
	set -e; for engine in $(ENGINES); do \
	  name=$${engine%%=*}; $(PYTHON) -m venv .venv-$$name; \
	  .venv-$$name/bin/pip install -q $$engine pytest pytest-timeout -e .; \
	  .venv-$$name/bin/python -m pytest tests/engines/test_$$name.py; \
	done

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q "torch$(TORCH)" -e .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
