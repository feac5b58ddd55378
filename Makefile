PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Explain in two sentences why the sky is blue.
PYTEST_ARGS ?=

BIN := $(VENV)/bin

.PHONY: demo test lint format

demo: $(VENV)/.installed-transformers
	$(BIN)/scalemul generate "$(MODEL)" --format fp8_block --prompt "$(PROMPT)"

test: lint
	$(BIN)/pytest $(PYTEST_ARGS)

lint: $(VENV)/.installed-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.installed-test
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra. Torch goes in first, or the extra would bring the newest release.
$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

.PRECIOUS: $(BIN)/pip
