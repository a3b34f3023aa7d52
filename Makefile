PYTHON ?= python3
BIN = .venv/bin

.PHONY: test demo format bench-setup

# Torch is pinned for development only, so that figures and fixtures repeat.
.venv/installed: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2

demo: .venv/installed
	$(BIN)/python examples/demo.py --out out

format: .venv/installed
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

bench-setup: .venv/installed
	$(BIN)/pip install -q -e ".[benchmarks]"
