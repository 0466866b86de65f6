PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
unexport PYTHONDONTWRITEBYTECODE

PAGE := bridge/stepwire_temporal/page/static

.PHONY: client lint-client page lint-page browser demo test lint

demo: .venv/installed page
	stepwire dev

test: lint client page browser tests/stock/node_modules/.installed
	pytest -q -n 2

lint: .venv/installed lint-client lint-page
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

client: client_js/dist/index.js

client_js/dist/index.js: client_js/node_modules/.installed $(shell find client_js/src -type f)
	cd client_js && npm run --silent build

lint-client: client_js/node_modules/.installed
	cd client_js && npm run --silent lint

page: $(PAGE)/main.js

$(PAGE)/main.js: client_js/node_modules/.installed $(shell find client_js/src client_js/page -type f)
	cd client_js && npm run --silent build:page -- ../$(PAGE)

lint-page: client_js/node_modules/.installed
	cd client_js && npm run --silent lint:page

# The tests use the chromium on PATH, or else Playwright's own.
browser: .venv/installed
	command -v chromium \
		|| { test "$$(id -u)" = 0 && apt-get update -qq \
			&& DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium; } \
		|| playwright install chromium

client_js/node_modules/.installed: client_js/package-lock.json
	cd client_js && npm ci --no-audit --no-fund --loglevel=error
	touch $@
