PYTHON ?= python3
PYTHON_310 ?= python3.10
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PROMPT ?= Write a Python function that checks whether a number is prime, and explain how it works.
TWIN_TESTS ?=
PATIENCE ?= 1
REPORT ?= build/gpu-check.txt

BIN := .venv/bin
BARE := .venv/bare
CUDA12 := .venv/cuda12
SPECULATORS := .venv/speculators
TENSORRT := .venv/tensorrt
OPTIMUM := .venv/optimum
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4
BUILD_INPUTS := pyproject.toml kernels/operations.h $(shell find kernels/cpu -type f)

# Tests start hundreds of processes, each of which would otherwise compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-builds test-twin test-lite extras-check lint wheel-check containers-check gpu-check gpu-kit gpu-check-rehearsal layout

demo: .venv/with-ort
	$(BIN)/edgekit run "$(MODEL)" "$(PROMPT)" --max-tokens 300 < /dev/null

test: .venv/with-test $(SPECULATORS) $(OPTIMUM)
	EDGEKIT_TEST_SPECULATORS=$(SPECULATORS) EDGEKIT_TEST_OPTIMUM=$(OPTIMUM) $(PYTEST) -m "not builds"

# Kernels and engines for hardware that this machine lacks, and under sanitisers.
test-builds: .venv/with-test $(CUDA12) $(TENSORRT)
	EDGEKIT_TEST_TENSORRT=$(TENSORRT) $(PYTEST) --dist worksteal -m builds
	EDGEKIT_TEST_CUDA12=1 PYTHONPATH=$(CUDA12) $(BIN)/pytest tests/cuda/test_cuda_compiling.py -k cuda_12

# The GPU backends' tests, on the host twin.
test-twin: .venv/with-test $(CUDA12) $(TENSORRT)
	EDGEKIT_TEST_TENSORRT=$(TENSORRT) $(BIN)/python tests/twin/run.py $(PYTEST) --cuda -k "$(TWIN_TESTS)"
	PYTHONPATH=$(CUDA12) $(BIN)/python tests/twin/run.py $(BIN)/pytest --cuda -k "test_families and llama3"

# The tests that need no torch, on JetPack 6's Python. The package is copied, to leave .venv's kernels alone.
# The instruction sets' tests are of C, which `make test` covers.
test-lite:
	$(PYTHON_310) -m venv .venv/lite
	.venv/lite/bin/python -m pip install --quiet ".[test-lite]"
	.venv/lite/bin/pytest --numprocesses auto --maxprocesses 4 --ignore=tests/test_instruction_sets.py

extras-check: .venv/with-lint
	bash .ci/extras-check $(BIN)/uv

# It takes the checkout's sources, and downloads and builds nothing. PARTS names some of its parts.
gpu-check: layout
	PYTHONPATH="$(CURDIR)/build/layout:$(CURDIR)/benchmarks" $(firstword $(wildcard $(BIN)/python) $(PYTHON)) \
	  -m gpu_check $(PARTS) --patience $(PATIENCE) --report "$(REPORT)" $(GPU_CHECK_FLAGS)

# What gpu-check needs on a machine without a network, in build/gpu-kit.
gpu-kit: .venv/with-ort
	PYTHONPATH=benchmarks $(BIN)/python -m gpu_check.pack $(GPU_KIT_FLAGS)

gpu-check-rehearsal: .venv/with-ort $(BARE)
	bash .ci/gpu-rehearsal "$(CURDIR)/$(BIN)/python" "$(CURDIR)/$(BARE)/bin/python"

# The package as it is installed, which mypy and import-linter need too.
layout:
	rm -rf build/layout && mkdir -p build/layout
	cp -rs "$(CURDIR)/toolkit" build/layout/edgekit
	cp -rs $(foreach part,exporters runtimes profiles kernels,"$(CURDIR)/$(part)") build/layout/edgekit

lint: .venv/with-lint layout
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=build/layout $(BIN)/mypy build/layout/edgekit benchmarks
	PYTHONPATH=build/layout $(BIN)/lint-imports --no-cache --no-logo

wheel-check: .venv/with-lint
	bash .ci/wheel-check "$(CURDIR)/$(BIN)/python"

containers-check: .venv/with-lint
	bash .ci/containers-check $(BIN)/hadolint

$(BIN)/python:
	$(PYTHON) -m venv .venv

# All that gpu-check expects of a GPU machine.
$(BARE): | $(BIN)/python
	$(PYTHON) -m venv $@.partial
	$@.partial/bin/python -m pip install --quiet "torch==2.13.0" "cuda-bindings==13.*" "nvidia-cuda-nvrtc==13.*" \
	  onnx onnx-ir onnxruntime pytest tokenizers
	mv $@.partial $@

# JetPack 6's versions. They cannot be installed beside CUDA 13's.
$(CUDA12): | $(BIN)/python
	$(BIN)/python -m pip install --quiet --target $@ "cuda-bindings==12.*" "nvidia-cuda-nvrtc-cu12==12.6.*"

# TensorRT's oldest and newest bindings, without its libraries, for their signatures.
$(TENSORRT): | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@.partial/10.3 "tensorrt-cu12-bindings==10.3.0"
	$(BIN)/python -m pip install --quiet --no-deps --target $@.partial/11 "tensorrt-cu13-bindings==11.*"
	mv $@.partial $@

# The oracle for EAGLE-3 and DFlash. It needs an older transformers, and only a few of its other dependencies.
$(SPECULATORS): | $(BIN)/python
	$(BIN)/python -m pip install --quiet --target $@.partial --no-deps "speculators==0.9.*" hs-connectors
	$(BIN)/python -m pip install --quiet --target $@.partial "transformers==5.19.*" datasets loguru openai psutil pydantic-settings
	mv $@.partial $@

# optimum-onnx needs transformers 4.
$(OPTIMUM): | $(BIN)/python
	$(BIN)/python -m pip install --quiet --target $@.partial --no-deps "optimum==2.1.*" "optimum-onnx==0.1.*" \
	  "transformers==4.57.*" "huggingface-hub<1" "tokenizers<0.23" requests urllib3 charset-normalizer
	mv $@.partial $@

.venv/with-%: $(BUILD_INPUTS) | $(BIN)/python
	@echo "Installing edgekit[$*] into .venv"
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
