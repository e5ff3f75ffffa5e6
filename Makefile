# Each target sets up .venv by itself, and again whenever pyproject.toml changes.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip --quiet
# For development only. It goes in first, or pip would fetch the newest build with all of CUDA.
TORCH := torch==2.13.0

# torchvision needs the torch of its own release, which brings CUDA: some 7 GB in all.
HEAVY_VENV ?= .venv-heavy
HEAVY_TORCH := torch==2.14.1 torchvision==0.29.1

.PHONY: demo test test-heavy dist bench vulkan

demo: .venv/.hub
	$(BIN)/python examples/demo.py

test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadgroup $(ARGS)

# timm, torchvision, Ray and the slower examples. ARGS=tests runs the usual tests on that torch.
test-heavy: $(HEAVY_VENV)/.heavy
	OMP_NUM_THREADS=1 $(HEAVY_VENV)/bin/pytest $(or $(ARGS),tests/heavy)

dist: .venv/.dev
	$(BIN)/python -m build

# For example: make bench DATA=~/data ARGS="minilm resnet18 --threads 1"
bench: .venv/.bench
	$(BIN)/python -m benchmarks.race $(ARGS) $(if $(DATA),--data $(DATA))

# The Vulkan engine's tests, checks and race, on whatever adapter there is.
vulkan: .venv/.dev .venv/.bench
	OCTAVO_REQUIRE_VULKAN=1 $(BIN)/pytest tests/vulkan
	$(BIN)/python -m benchmarks.vulkan $(ARGS) $(if $(DATA),--data $(DATA))

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.hub .venv/.dev .venv/.bench: .venv/.%: pyproject.toml | $(BIN)/python
	$(PIP) install $(TORCH)
	$(PIP) install $(TORCH) --editable '.[$*]'
	$(if $(filter dev bench,$*),$(PIP) uninstall --yes openvino-telemetry)
	touch $@

$(HEAVY_VENV)/.heavy: pyproject.toml
	$(PYTHON) -m venv $(HEAVY_VENV)
	$(HEAVY_VENV)/bin/pip --quiet install $(HEAVY_TORCH) --editable '.[heavy]'
	$(HEAVY_VENV)/bin/pip --quiet uninstall --yes openvino-telemetry
	touch $@
