PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CPU_TORCH := torch==2.13.0

.PHONY: setup demo test lint wheel benchmarks

setup: $(VENV)/.product

demo: $(VENV)/.product
	$(BIN)/t2g demo

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: $(VENV)/.dev
	rm -rf dist
	$(BIN)/python -m build --wheel

benchmarks: $(VENV)/.benchmarks

# Linux's default torch brings gigabytes of CUDA libraries. With no GPU, take the CPU build: from pip's own sources
# if they have it, and otherwise through uv, which knows where PyTorch publishes it.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	@if [ "$$(uname -s)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then \
		echo "No GPU here, so installing the CPU build of torch."; \
		$(BIN)/pip install -q '$(CPU_TORCH)+cpu' 2>/dev/null || { \
			$(BIN)/pip install -q uv && $(BIN)/uv pip install --python $(BIN)/python --torch-backend cpu '$(CPU_TORCH)'; }; \
	fi
	@touch $@

$(VENV)/.product: pyproject.toml | $(VENV)/.torch
	$(BIN)/pip install -q -e .
	@touch $@

$(VENV)/.dev $(VENV)/.benchmarks: $(VENV)/.%: pyproject.toml | $(VENV)/.torch
	$(BIN)/pip install -q -e '.[$*]'
	@touch $@ $(VENV)/.product
