PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PROMPT ?= Write a Python function that checks whether a number is prime, and explain how it works.

BIN := .venv/bin
BUILD_INPUTS := pyproject.toml $(shell find kernels -type f)

.PHONY: demo test lint wheel-check

demo: .venv/with-ort
	$(BIN)/edgekit run "$(MODEL)" "$(PROMPT)" --max-tokens 300

test: .venv/with-test
	$(BIN)/pytest

# mypy and import-linter need the package laid out as it is installed.
lint: .venv/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/layout && mkdir -p build/layout
	cp -rs "$(CURDIR)/toolkit" build/layout/edgekit
	cp -rs "$(CURDIR)/exporters" "$(CURDIR)/runtimes" "$(CURDIR)/profiles" build/layout/edgekit
	MYPYPATH=build/layout $(BIN)/mypy build/layout/edgekit benchmarks
	PYTHONPATH=build/layout $(BIN)/lint-imports --no-cache --no-logo

wheel-check: .venv/with-lint
	bash .ci/wheel-check "$(CURDIR)/$(BIN)/python"

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/with-%: $(BUILD_INPUTS) | $(BIN)/python
	@echo "Installing edgekit[$*] into .venv"
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
