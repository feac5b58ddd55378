PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Explain in two sentences why the sky is blue.
PYTEST_ARGS ?=
WORKERS ?= 2

# Packages are installed without bytecode, so the modules that the tests use must keep theirs.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --no-compile
TRITON_TESTS := tests/test_compiles_triton.py tests/test_compiles_quantizers.py
TRITON_TESTS += tests/test_compiles_expert_passes.py
TRITON_TESTS += tests/test_compiles_rope.py tests/test_compiles_attention.py
TRITON_TESTS += tests/test_unwritable_folders.py
TRANSFORMERS_TESTS := tests/test_from_pretrained.py tests/test_stepping.py
TRANSFORMERS_TESTS += tests/test_paged_stepping.py
TRANSFORMERS_TESTS += tests/test_stored_formats.py::test_a_saved_model_loads
TORCHAO_TESTS := tests/test_quantize_peers.py tests/test_torchao_weights.py
TORCHAO_TESTS += tests/test_bench_training.py::test_torchao_is_timed_at_its_defaults_and_at_its_best
PACKAGES_triton-oldest := "triton==3.6.*"
PACKAGES_triton-newest := triton
PACKAGES_transformers-oldest := "transformers==5.17.*" "huggingface_hub<2" httpx httpcore certifi
# It is kept out of the environment, where transformers would import it in every process.
PACKAGES_transformers-oldest += torchao

CHECKS := test-python lint test-transformers-oldest
ifeq ($(shell uname),Linux)
CHECKS += test-triton-oldest test-triton-newest
endif

.PHONY: demo test test-all test-python test-transformers-oldest lint format

demo: $(VENV)/.installed-transformers
	$(BIN)/scalemul generate "$(MODEL)" --format fp8_block --prompt "$(PROMPT)"

# The checks run side by side, so a second thread of torch's would spin while it waits for a core.
test: export OMP_NUM_THREADS ?= 1
# No test reads a kernel's line numbers.
test: export TRITON_DISABLE_LINE_INFO ?= 1
# The two Tritons divide a spread of the cases between them. With test-all each compiles every one.
test:
	$(MAKE) -j 2 $(CHECKS) SPREAD="-m 'not exhaustive'" SHARE_oldest=--half=0 SHARE_newest=--half=1

test-all: $(CHECKS)

test-python: $(VENV)/.installed-test
	$(BIN)/pytest -n $(WORKERS) $(addprefix --ignore ,$(TRITON_TESTS)) $(SPREAD) $(PYTEST_ARGS)

test-triton-%: $(VENV)/triton-%/.installed $(VENV)/.installed-test
	PYTHONPATH=$(VENV)/triton-$* $(BIN)/pytest $(TRITON_TESTS) $(SPREAD) $(SHARE_$*) $(PYTEST_ARGS)

# The newest huggingface_hub registers a pytest plugin that the older one lacks.
test-transformers-oldest: $(VENV)/transformers-oldest/.installed $(VENV)/.installed-test
	PYTHONPATH=$(VENV)/transformers-oldest $(BIN)/pytest --disable-plugin-autoload \
		$(TRANSFORMERS_TESTS) $(TORCHAO_TESTS) -k "not peaks" $(PYTEST_ARGS)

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
	$(INSTALL) "$(TORCH)"
	$(INSTALL) --editable ".[$*]"
	touch $@

# Other releases go in folders of their own. A GPU build of torch pins the environment's Triton.
$(VENV)/%/.installed: | $(BIN)/pip
	$(INSTALL) --no-deps --upgrade --target $(@D) $(PACKAGES_$*)
	touch $@

.PRECIOUS: $(BIN)/pip $(VENV)/%/.installed
