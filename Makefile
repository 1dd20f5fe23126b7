# Each target sets up the environment that it needs. PYTHON chooses the interpreter.
PYTHON ?= python3
VENV ?= .venv
XLA_VENV ?= .venv-xla
BIN := $(VENV)/bin
READY := $(VENV)/.ready
XLA_READY := $(XLA_VENV)/.ready

# Python compiles what is imported, which is a small part of what is installed.
INSTALL := pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

# One rank for each GPU, or two on the CPU.
RANKS ?= $(shell $(BIN)/python -c "import torch; print(torch.cuda.device_count() or 2)")
CORE_TESTS := tests/api tests/runtime tests/tensor

.PHONY: demo test lint test-xla soak bench

demo: $(READY)
	$(BIN)/torchrun --standalone --nproc-per-node $(RANKS) examples/finetune.py $(ARGS)

test: lint
	$(BIN)/pytest -m "not soak" $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# torch_xla needs torch 2.9, which is also the oldest that we support, so the core tests run here too.
test-xla: $(XLA_READY)
	$(XLA_VENV)/bin/python -m pytest tests/xla $(CORE_TESTS) --once -m "not (hypothesis or slow or soak)" $(ARGS)

soak: $(READY)
	HYPOTHESIS_PROFILE=soak $(BIN)/pytest -m "hypothesis or slow or soak" $(ARGS)

bench: $(READY)
	$(BIN)/python benchmarks/compare.py $(ARGS)

# torch goes first and pinned, so that no other package chooses its version.
$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/$(INSTALL) torch==2.13.0
	$(BIN)/$(INSTALL) --editable '.[dev]'
	touch $@

# conda-forge has a CPU build of torch 2.9. pip's brings several GB of CUDA libraries, but works too.
$(XLA_READY): pyproject.toml
	rm -rf $(XLA_VENV)
	if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix $(abspath $(XLA_VENV)) --channel conda-forge \
			python=3.11 'pytorch=2.9.1=cpu_generic*' pip numpy; \
	else \
		$(PYTHON) -m venv $(XLA_VENV) && $(XLA_VENV)/bin/$(INSTALL) torch==2.9.1 numpy; \
	fi
	$(XLA_VENV)/bin/python -m $(INSTALL) --editable '.[testing]' torch_xla==2.9.0 pytest pillow tqdm
	$(XLA_VENV)/bin/python -m $(INSTALL) --no-deps mlxtend
	touch $@
