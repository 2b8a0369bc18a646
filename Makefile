PYTHON ?= python3
BIN := .venv/bin
# Empty takes the newest torch that installs.
TORCH ?= ==2.13.0
ENGINES := vllm==0.36.0 sglang==1.0.1 llguidance xgrammar mistral_common oss-harmony \
  outlines_core lark gguf compressed-tensors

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

test-engines:
	$(PYTHON) -m venv .venv-engines
	.venv-engines/bin/pip install -q -r tests/engines/requirements.txt -e .
	.venv-engines/bin/pip install -q --no-deps $(ENGINES)
	.venv-engines/bin/python -m pytest tests/engines

.venv/.installed: pyproject.toml setup.py $(wildcard csrc/shm/*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q "torch$(TORCH)" -e .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
