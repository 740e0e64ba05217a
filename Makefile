# Every target works in its own virtual environment. TORCH picks the release of torch: make test TORCH=2.9.1
TORCH ?= 2.13.0
PYTHON ?= python3
VENV ?= .venv-torch$(TORCH)
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test test-slow sweep asan lint docs bench projects

demo: $(READY)
	$(BIN)/npusim run examples/llama.py

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --dist loadfile $(ARGS)
	$(if $(ARGS),,OMP_NUM_THREADS=1 $(BIN)/pytest -q --npu-triton tests/triton)

test-slow: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -m slow $(ARGS)

sweep: $(READY)
	$(BIN)/python tests/helpers/sweep.py $(ARGS)

# The small quarantine lets the tests of memory growth pass.
asan: export NPUSIM_CXXFLAGS = -fsanitize=address -g
asan: $(READY)
	$(BIN)/npusim build
	ASAN_OPTIONS=detect_leaks=0:quarantine_size_mb=4:thread_local_quarantine_size_kb=64 \
	  LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
	  $(BIN)/pytest -q tests/device tests/ops/aten tests/graphs/test_replay.py tests/integration/test_data.py $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror src/npusim/device/core/csrc/*
	$(BIN)/lint-imports --no-cache

docs: $(READY)
	$(BIN)/python tools/generate_operators_doc.py $(ARGS)
	$(BIN)/python tools/generate_wrappers_doc.py $(ARGS)
	$(BIN)/python tools/record_messages.py $(ARGS)
	$(BIN)/python tools/generate_rules_doc.py $(ARGS)

bench: $(READY)
	$(BIN)/python benchmarks/run.py
	$(BIN)/python benchmarks/attention_memory.py
	$(BIN)/python benchmarks/all_reduce.py
	$(BIN)/python benchmarks/triton_kernels.py
	$(BIN)/python benchmarks/check_scaling.py
	$(BIN)/python benchmarks/size.py

# Each of these installs a released project from PyPI into an environment of its own. ARGS="ray trl" picks some.
projects:
	for name in $(or $(ARGS),$(notdir $(patsubst %/run.sh,%,$(wildcard projects/*/run.sh)))); do \
	  TORCH=$(TORCH) PYTHON=$(PYTHON) bash projects/$$name/run.sh || exit; done

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==$(TORCH)
	$(BIN)/pip install -q -e ".[test,models,lint]"
	$(BIN)/npusim build
	touch $@
