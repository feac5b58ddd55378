PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Explain in two sentences why the sky is blue.
PYTEST_ARGS ?= -n 2

BIN := $(VENV)/bin
TRITON_TESTS := tests/test_compiles_triton.py tests/test_compiles_quantizers.py
TRITON_TESTS += tests/test_compiles_expert_passes.py
TRANSFORMERS_TESTS := tests/test_from_pretrained.py tests/test_stepping.py -k "not peaks"
PACKAGES_triton-oldest := "triton==3.6.*"
PACKAGES_triton-newest := triton
PACKAGES_transformers-oldest := "transformers==5.17.*" "huggingface_hub<2" httpx httpcore certifi

.PHONY: demo test test-python test-transformers-oldest lint format

demo: $(VENV)/.installed-transformers
	$(BIN)/scalemul generate "$(MODEL)" --format fp8_block --prompt "$(PROMPT)"

test: lint test-python test-transformers-oldest
ifeq ($(shell uname),Linux)
test: test-triton-oldest test-triton-newest
endif

test-python: $(VENV)/.installed-test
	$(BIN)/pytest $(addprefix --ignore ,$(TRITON_TESTS)) $(PYTEST_ARGS)

test-triton-%: $(VENV)/triton-%/.installed $(VENV)/.installed-test
	PYTHONPATH=$(VENV)/triton-$* $(BIN)/pytest $(TRITON_TESTS) $(PYTEST_ARGS)

# The newest huggingface_hub registers a pytest plugin that the older one lacks.
test-transformers-oldest: $(VENV)/transformers-oldest/.installed $(VENV)/.installed-test
	PYTHONPATH=$(VENV)/transformers-oldest $(BIN)/pytest --disable-plugin-autoload -p xdist \
		$(TRANSFORMERS_TESTS) $(PYTEST_ARGS)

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

# Other releases go in folders of their own. A GPU build of torch pins the environment's Triton.
$(VENV)/%/.installed: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(@D) $(PACKAGES_$*)
	touch $@

.PRECIOUS: $(BIN)/pip $(VENV)/%/.installed
