PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test lint

demo: .venv/installed
	stepwire dev

test: lint tests/stock/node_modules/.installed
	pytest -q -n 2

lint: .venv/installed
	ruff check .
	ruff format --check .
	mypy
	lint-imports

.venv/installed: pyproject.toml
	test -x $(BIN)/uv || ($(PYTHON) -m venv .venv && $(BIN)/pip install --quiet uv)
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv \
		--editable . --all-extras -r pyproject.toml --group dev
	touch $@

tests/stock/node_modules/.installed: tests/stock/package-lock.json
	cd tests/stock && npm ci --no-audit --no-fund --loglevel=error
	touch $@
