PYTHON ?= python3
JOBS ?= 2
# The tests start many processes, and each would compile this package again.
unexport PYTHONDONTWRITEBYTECODE
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet $(PIP_FLAGS) --constraint constraints.txt
PLUGINS := $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))
RECIPE := pyproject.toml constraints.txt $(PLUGINS:%=%/pyproject.toml)

PLUGIN_TESTS := $(PLUGINS:%=test-%)

.PHONY: run test test-slow $(PLUGIN_TESTS) lint docs wheels

# Train the char-lstm recipe. Pass flags as in: make run ARGS="--data.path book.txt"
run: .venv/run
	$(BIN)/tn-lightning run char-lstm $(ARGS)

# Each job gets one thread, since idle threads would spin on the others' cores.
test: export OMP_NUM_THREADS := 1
test: .venv/dev
	$(BIN)/pytest --quiet --numprocesses $(JOBS) --dist loadfile -m "not slow"
	$(MAKE) --no-print-directory --jobs $(JOBS) $(PLUGIN_TESTS)

test-slow: .venv/dev
	$(BIN)/pytest --quiet -m slow

$(PLUGIN_TESTS): test-%: .venv/dev
	$(BIN)/pytest --quiet $*

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/dev
	$(BIN)/mkdocs build --strict --quiet

wheels: .venv/dev
	rm -rf dist
	set -e; for project in . $(PLUGINS); do $(BIN)/python -m build --quiet --no-isolation --outdir dist $$project; done

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/run: $(RECIPE) | $(BIN)/python
	$(INSTALL) --editable . --editable plugins/fused-lstm
	touch $@

.venv/dev: $(RECIPE) | $(BIN)/python
	$(INSTALL) --editable ".[dev]" $(PLUGINS:%=--editable %)
	touch $@ .venv/run
