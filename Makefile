PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# The install compiles nothing, so without bytecode each test's subprocess would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test

demo: .venv/installed
	$(BIN)/dirl-train recipes/digits_semi.yaml

# A huge inherited timeout overflows in the hub client's sockets.
test: export HF_HUB_ETAG_TIMEOUT = 300
test: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[export,render]'
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --no-compile --editable '.[dev]'
	touch $@ .venv/installed
