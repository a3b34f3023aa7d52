# h5py, ale-py, onnxruntime and Ray have no builds for a later Python yet.
PYTHON ?= python$(shell cat .python-version)
BIN = .venv/bin

.PHONY: test docs sabotage test-oldest demo format bench-setup

# Torch is pinned for development only, so that figures and fixtures repeat.
.venv/installed: setup.cfg .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install -q -e ".[dev,docs]" torch==2.16.0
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

# The lower bounds of setup.cfg. For the compiled libraries, they are the first releases that support Python 3.14.
OLDEST = torch==2.10.0 stable-baselines3==2.7.0 sb3-contrib==2.7.0 gymnasium==1.1.0 numba==0.63.0 numpy==2.3.2 scipy==1.16.1 joblib==1.5.3 \
	h5py==3.15.0 pandas==2.3.3 pyarrow==22.0.0 matplotlib==3.10.5

test-oldest:
	$(PYTHON) -m venv --clear out/oldest
	out/oldest/bin/pip install -q -e ".[dev]" $(OLDEST)
	OMP_NUM_THREADS=1 out/oldest/bin/pytest -q -n 2

demo: .venv/installed
	$(BIN)/python examples/demo.py --out out

format: .venv/installed
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# Box2D has no build for this Python, so it is compiled here.
bench-setup: .venv/installed
	$(BIN)/pip install -q swig setuptools
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pip install -q --no-build-isolation box2d-py
	$(BIN)/pip install -q -e ".[benchmarks]"
