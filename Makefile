PYTHON ?= python3
BIN = .venv/bin

.PHONY: test docs sabotage test-oldest demo format bench-setup

# Torch is pinned for development only, so that figures and fixtures repeat.
.venv/installed: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e ".[dev,docs]"
	touch $@

test: .venv/installed docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2

# Every page is read afresh, because Sphinx does not repeat the warnings of a page that has not changed.
docs: .venv/installed
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --builder html docs out/docs

# With a part of the method switched off, every test that is marked as claiming that part must fail.
sabotage: .venv/installed
	for part in learning averaging projection; do OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --sabotage=$$part || exit 1; done

# The lower bounds of setup.cfg. On Linux, that torch brings gigabytes of CUDA libraries.
OLDEST = torch==2.8.0 stable-baselines3==2.7.0 sb3-contrib==2.7.0 gymnasium==1.1.0 numba==0.61.0 numpy==1.26.4 scipy==1.11.1 joblib==1.4.0 \
	h5py==3.9.0 pandas==2.1.0 pyarrow==14.0.1

test-oldest:
	$(PYTHON) -m venv out/oldest
	out/oldest/bin/pip install -q -e ".[dev]" $(OLDEST)
	OMP_NUM_THREADS=1 out/oldest/bin/pytest -q -n 2

demo: .venv/installed
	$(BIN)/python examples/demo.py --out out

format: .venv/installed
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

bench-setup: .venv/installed
	$(BIN)/pip install -q -e ".[benchmarks]"
