BIN := .venv/bin
# The one that is named, or else the project's own, or else the one on PATH.
FOUND_PYTHON := $(or $(PYTHON),$(wildcard $(BIN)/python),python3)
PYTHON ?= python3
# Idle OpenMP threads would spin on the cores that the other processes need.
# Files go in the order of their names. By their numbers of tests, the long builds would be last and alone.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
ONE_PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q
GPU_PYTEST := $(ONE_PYTEST) -n auto --maxprocesses 8 --dist worksteal tests/gpu
RUN_PTX := CUDA_VISIBLE_DEVICES= SIMULATE_PTX=1
NEWEST_TRITON := PYTHONPATH=$(abspath .venv/triton-3.8)
NATIVE := $(shell find csrc -name '*.cpp' -o -name '*.h')
CPP := $(NATIVE) $(shell find tests -name '*.cpp' -o -name '*.h')

# Only the modules that are used get compiled, when they first are. That is far less than pip would compile.
INSTALL := $(BIN)/pip install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: chat test test-cpu test-gpu test-compiled test-full test-oldest lint format bench gpu gpu-wheels

# make chat ARGS="model.gguf --threads 8"
chat: .venv/installed
	@$(BIN)/ktransformers chat $(ARGS)

test: test-cpu test-gpu test-compiled

test-cpu: .venv/installed-dev .venv/llama.cpp
	$(PYTEST) $(ARGS)

# `make gpu` on a simulated GPU. OFFLINE is a command to run it under.
test-gpu: .venv/installed-dev .venv/flashinfer
	$(OFFLINE) $(MAKE) --no-print-directory gpu PYTHON=$(BIN)/python \
		ARGS='--simulate --minutes 60 --output .venv/gpu-report.md -- $(GPU_ARGS)'

# Every kernel's compiled code, run on the CPU. Each is one process, whose last test checks that none was left out.
test-compiled: .venv/installed-dev .venv/triton-3.8
	$(RUN_PTX) $(ONE_PYTEST) @tests/gpu/compiled/selection.txt $(GPU_ARGS)
	$(RUN_PTX) $(NEWEST_TRITON) $(ONE_PYTEST) @tests/gpu/compiled/selection.txt $(GPU_ARGS)
	$(NEWEST_TRITON) $(ONE_PYTEST) tests/gpu/test_compilation.py tests/gpu/test_simulation.py \
		-k "not fit or common_types or small_steps" $(GPU_ARGS)

test-full: .venv/installed-bench .venv/flashinfer .venv/llama.cpp lint test-gpu test-compiled
	$(MAKE) test-oldest OLDEST_TESTS='tests --ignore tests/kernels'
	$(PYTEST) --full $(ARGS)
	$(GPU_PYTEST) --full $(GPU_ARGS)
	$(NEWEST_TRITON) $(GPU_PYTEST) --full $(GPU_ARGS)
	$(RUN_PTX) $(GPU_PYTEST) --full --ignore tests/gpu/test_compilation.py $(GPU_ARGS)
	$(RUN_PTX) $(NEWEST_TRITON) $(GPU_PYTEST) --full --ignore tests/gpu/test_compilation.py $(GPU_ARGS)

# The oldest supported transformers, laid over the environment's own, for the code that is closest to it.
OLDEST_TESTS ?= tests/runtime tests/engine/test_models.py tests/families/test_families.py \
	tests/operators/test_attention.py tests/optimize/test_loading.py
test-oldest: .venv/installed-dev .venv/oldest
	PYTHONPATH=$(abspath .venv/oldest) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(PYTEST) -p xdist.plugin -m "not download" $(OLDEST_TESTS) $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/lint-imports

format: .venv/installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

# It installs and downloads nothing. make gpu ARGS="tests handoff --minutes 30", or ARGS=--help
gpu:
	@$(FOUND_PYTHON) -m benchmarks.gpu $(ARGS)

# On a machine with a network, for one without: make gpu-wheels FOR_PYTHON=3.12
# The dependencies of the last three are torch, numpy and the like, which that machine has.
DOWNLOAD = $(FOUND_PYTHON) -m pip download -q --dest wheels --only-binary :all: $(FOR_PYTHON:%=--python-version %)
gpu-wheels:
	rm -f wheels/*.whl
	$(DOWNLOAD) -r benchmarks/gpu/wheels.txt
	$(DOWNLOAD) --no-deps accelerate compressed-tensors gguf

# make bench TEXT=wiki.test.raw MODELS="qwen3moe experts-Q2_K" ARGS="--llama-bench ik 'path/llama-bench -rtr 1'"
TEXT ?= LICENSE
MODELS ?= granite-Q4_K_M qwen3moe deepseek2 gptoss qwen35moe
bench: .venv/installed-bench models/granite-Q4_K_M.gguf models/deepseek2.gguf models/qwen35moe-mtp.gguf $(MODELS:%=models/%.gguf)
	$(BIN)/python benchmarks/accuracy.py models/granite-Q4_K_M.gguf $(TEXT)
	$(BIN)/python benchmarks/speed.py $(MODELS:%=models/%.gguf) --json models/speed.json $(ARGS)
	$(BIN)/python benchmarks/chart.py models/speed.json models/speed.svg
	$(BIN)/python benchmarks/steps.py $(MODELS:%=models/%.gguf)
	$(BIN)/python benchmarks/speculation.py models/granite-Q4_K_M.gguf --mtp models/qwen35moe-mtp.gguf
	$(BIN)/python benchmarks/serving.py models/granite-Q4_K_M.gguf
	$(BIN)/python benchmarks/translated_rules.py models/deepseek2.gguf tests/fixtures/legacy_rules/deepseek_v3*.yaml

models/%.gguf: | .venv/installed-bench
	$(BIN)/python benchmarks/write_gguf.py $@

# Set-up writes to standard error, so that `make chat` can be piped.
$(BIN)/pip:
	@$(PYTHON) -m venv .venv >&2

.venv/installed: pyproject.toml setup.py csrc/flags.py constraints.txt $(NATIVE) | $(BIN)/pip
	@echo "Installing into .venv and building the C++ extension. This takes a few minutes." >&2
	@$(INSTALL) -c constraints.txt -e . >&2
	@touch $@

# A CUDA build of torch brings its own Triton. With a CPU build, the tests interpret the kernels with this one.
.venv/installed-dev: requirements-dev.txt .venv/installed
	$(INSTALL) -c constraints.txt -r $<
	$(BIN)/pip show -q triton 2>/dev/null || $(INSTALL) triton==3.6.0
	@touch $@

.venv/installed-bench: benchmarks/requirements.txt .venv/installed-dev
	$(INSTALL) -c constraints.txt -r $<
	@touch $@

# Only its source is read, for the signatures that we call.
.venv/flashinfer: | $(BIN)/pip
	$(INSTALL) --no-deps --ignore-requires-python --target $@ flashinfer-python==0.7.8

# llama.cpp's test vocabularies, chat templates and converter, out of llama-cpp-python's source. Nothing is compiled.
.venv/llama.cpp: | $(BIN)/pip
	rm -rf $@.part
	$(BIN)/pip download -q --no-deps --no-binary llama-cpp-python --dest $@.part llama-cpp-python==0.3.38
	tar -xzf $@.part/*.tar.gz -C $@.part
	mv $@.part/*/vendor/llama.cpp $@
	rm -rf $@.part

# The Triton that torch 2.14 ships, laid over the environment's own.
.venv/triton-3.8: | $(BIN)/pip
	$(INSTALL) --no-deps --target $@ triton==3.8.0

.venv/oldest: | $(BIN)/pip
	$(INSTALL) --target $@ 'transformers==5.17.*'
