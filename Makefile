PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TESTED_TORCH := torch==2.13.0
# auto, cpu, or one of PyTorch's CUDA variants, such as cu126. Any but auto replaces the build that is there.
TORCH_BACKEND ?= auto
# pip or uv. uv is several times as fast, but does not read pip's settings, such as a company's own index.
INSTALLER ?= pip

.PHONY: setup demo test test-all lint wheel benchmarks

setup: $(VENV)/.product

demo: $(VENV)/.product
	$(BIN)/t2g demo

# The tests start hundreds of interpreters, which would each compile the project anew if none kept its bytecode.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --dist loadfile --no-loadscope-reorder

test: $(VENV)/.dev
	$(PYTEST) -n 2 -m 'not servers and not slow'

# The third process keeps two cores busy while a test waits for a server.
test-all: $(VENV)/.dev
	$(PYTEST) -n 3

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: $(VENV)/.dev
	rm -rf dist
	$(BIN)/python -m build --wheel

benchmarks: $(VENV)/.benchmarks

# Linux's default torch brings gigabytes of CUDA libraries, so it is taken only where GPUs are in reach: on this
# machine, or on the SLURM cluster whose login node this is. uv knows where PyTorch publishes its other builds.
GPUS_IN_REACH = nvidia-smi -L >/dev/null 2>&1 || timeout 20 sinfo --noheader --format=%G 2>/dev/null | grep -q gpu
UV_INSTALL = $(BIN)/pip install -q uv && $(BIN)/uv pip install --python $(BIN)/python
INSTALL = $(if $(filter uv,$(INSTALLER)),$(UV_INSTALL),$(BIN)/pip install) -q
TORCH_INSTALL = $(UV_INSTALL) --reinstall-package torch

ifeq ($(TORCH_BACKEND),auto)
BACKEND = $(shell if [ "$$(uname -s)" != Linux ] || $(GPUS_IN_REACH); then echo default; else echo cpu; fi)
else
BACKEND = $(TORCH_BACKEND)
.PHONY: $(VENV)/.torch
endif

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	@backend=$(BACKEND); case $$backend in \
	default) ;; \
	cpu) echo "Installing the CPU build of torch. For GPUs on other nodes, run: make setup TORCH_BACKEND=cu130"; \
		$(BIN)/pip install -q '$(TESTED_TORCH)+cpu' 2>/dev/null || \
		{ $(TORCH_INSTALL) --torch-backend cpu '$(TESTED_TORCH)'; } ;; \
	*) $(TORCH_INSTALL) --torch-backend $$backend '$(TESTED_TORCH)' ;; \
	esac
	@touch $@

$(VENV)/.product: pyproject.toml | $(VENV)/.torch
	$(INSTALL) -e .
	@touch $@

$(VENV)/.dev $(VENV)/.benchmarks: $(VENV)/.%: pyproject.toml | $(VENV)/.torch
	$(INSTALL) -e '.[$*]'
	@touch $@ $(VENV)/.product
