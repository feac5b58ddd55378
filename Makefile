PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Explain in two sentences why the sky is blue.
PYTEST_ARGS ?= -n 2

BIN := $(VENV)/bin
TRITON_TESTS := tests/test_compiles_triton.py tests/test_compiles_quantizers.py
TRITON_TESTS += tests/test_compiles_expert_passes.py
TRITON_oldest := triton==3.6.*
TRITON_newest := triton

.PHONY: demo test test-python lint format

demo: $(VENV)/.installed-transformers
	$(BIN)/scalemul generate "$(MODEL)" --format fp8_block --prompt "$(PROMPT)"

test: lint test-python
ifeq ($(shell uname),Linux)
test: test-triton-oldest test-triton-newest
endif

test-python: $(VENV)/.installed-test
	$(BIN)/pytest $(addprefix --ignore ,$(TRITON_TESTS)) $(PYTEST_ARGS)

test-triton-%: $(VENV)/triton-%/.installed $(VENV)/.installed-test
	PYTHONPATH=$(VENV)/triton-$* $(BIN)/pytest $(TRITON_TESTS) $(PYTEST_ARGS)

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

# Each in a folder of its own, since a GPU build of torch pins the environment's Triton.
$(VENV)/triton-%/.installed: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(@D) "$(TRITON_$*)"
	touch $@

.PRECIOUS: $(BIN)/pip $(VENV)/triton-%/.installed
