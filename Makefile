# Each target sets up .venv by itself, and again whenever pyproject.toml changes.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip --quiet
# For development only. It goes in first, or pip would fetch the newest build with all of CUDA.
TORCH := torch==2.13.0

.PHONY: demo test bench

demo: .venv/.hub
	$(BIN)/python examples/demo.py

test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadgroup $(ARGS)

# For example: make bench DATA=~/data ARGS="minilm resnet18 --threads 1"
bench: .venv/.bench
	$(BIN)/python -m benchmarks.race $(ARGS) $(if $(DATA),--data $(DATA))

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.hub .venv/.dev .venv/.bench: .venv/.%: pyproject.toml | $(BIN)/python
	$(PIP) install $(TORCH)
	$(PIP) install $(TORCH) --editable '.[$*]'
	$(if $(filter dev bench,$*),$(PIP) uninstall --yes openvino-telemetry)
	touch $@
