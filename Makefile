PYTHON ?= python3
BIN := .venv/bin
ENGINES := .venv/engines

.PHONY: run test test-engines lint bench

run: .venv/installed
	$(BIN)/isonorm check

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses=auto --dist=worksteal $(PYTEST_ARGS)

test-engines: $(ENGINES)/installed
	$(ENGINES)/bin/pytest -m 'not slow' $(PYTEST_ARGS) tests/integrations

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

bench: .venv/installed
	$(BIN)/isonorm bench

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet $(PINS) --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet $(PINS) --editable '.[dev,chart,diffusers,models]'
	touch $@ .venv/installed

# SGLang does not install on the latest Python. PYENV_VERSION selects the interpreter where pyenv manages it.
$(ENGINES)/installed: pyproject.toml tests/integrations/requirements/sglang.txt
	PYENV_VERSION=3.12 python3.12 -m venv --clear $(ENGINES)
	$(ENGINES)/bin/pip install --quiet --no-compile --no-deps --editable . sglang==1.0.1 \
		--requirement tests/integrations/requirements/sglang.txt
	touch $@
