PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
unexport PYTHONDONTWRITEBYTECODE

PAGE := bridge/stepwire_temporal/page/static

.PHONY: client lint-client page lint-page browser system-browser nginx pgbouncer demo test test-all pytest lint lint-python

demo: .venv/installed page
	stepwire dev

# The tests often wait on other processes, so they take more workers than there are cores.
WORKERS ?= 5

test: SELECTION := not extended
test-all: docs
test test-all:
	$(MAKE) --no-print-directory --jobs=4 --keep-going pytest lint SELECTION="$(SELECTION)"

# With one thread for Go code, each worker's Temporal server takes a tenth less CPU.
pytest: browser nginx pgbouncer client page tests/stock/node_modules/.installed
	GOMAXPROCS=1 pytest -q -n $(WORKERS) --dist loadgroup --no-loadscope-reorder -m "$(SELECTION)"

lint: lint-python lint-client lint-page

lint-python: .venv/installed
	ruff check .
	ruff format --check .
	mypy
	lint-imports

.PHONY: docs

docs: .venv/docs
	mkdocs build

.venv/docs: .venv/dependencies
	$(BIN)/uv pip install --quiet --python .venv --constraints constraints.txt --group docs
	touch $@

.PHONY: histories long-run

histories: .venv/installed
	pytest -q tests/unit/replay/record.py

long-run: .venv/installed
	python -m benchmarks.long_run

.PHONY: bench nats-server

# `make bench MEASURES="latency load"` runs only those. Either way it rewrites docs/benchmarks.md.
bench: .venv/installed page browser nats-server benchmarks/peer/workflow-bundle.js
	uv pip install --quiet --python .venv --group bench
	python -m benchmarks --save $(MEASURES)

nats-server: system-browser
	-command -v nats-server || test -x /usr/sbin/nats-server || test "$$(id -u)" != 0 \
		|| { apt-get update -qq \
		&& DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends nats-server; }

benchmarks/peer/workflow-bundle.js: benchmarks/peer/package-lock.json benchmarks/peer/workflows.mjs
	cd benchmarks/peer && npm ci --no-audit --no-fund --loglevel=error && node bundle.mjs

.PHONY: soak fuzz test-upgrade test-postgres test-hosted test-ably test-providers

soak: .venv/installed nginx
	python -m tests.faults.soak $(SOAK_OPTIONS)

fuzz: .venv/installed client
	STEPWIRE_FUZZ_EXAMPLES=$${STEPWIRE_FUZZ_EXAMPLES:-20000} \
		pytest -q -n 2 --timeout=0 tests/integration/relay/test_fuzz.py tests/unit/fold/test_fuzz.py

# It takes the last release from git's history, which CI's clone may lack.
test-upgrade: .venv/installed client tests/stock/node_modules/.installed
	pytest -q --timeout=300 tests/faults/upgrade/from_release.py

# It leaves out the repeats on the hosted imitation, and those that work on an SQLite store's files.
test-postgres: .venv/installed tests/stock/node_modules/.installed
	STEPWIRE_TEST_POSTGRES=1 pytest -q -k "not [hosted and not full_disk and not lost_tail" \
		tests/faults/guarantees

test-hosted: .venv/installed tests/stock/node_modules/.installed
	STEPWIRE_TEST_HOSTED=1 pytest -q tests/faults/guarantees

test-ably: .venv/installed tests/stock/node_modules/.installed
	@test -n "$$STEPWIRE_TEST_ABLY_KEY" || { echo "Set STEPWIRE_TEST_ABLY_KEY to a key of an" \
		"Ably app whose 'test' namespace has the mutableMessages rule." >&2; exit 2; }
	pytest -q -m "not needs_relay" tests/faults/guarantees

test-providers: .venv/installed
	STEPWIRE_TEST_PROVIDERS=1 pytest -v tests/integration/providers -k test_real

.venv/dependencies: pyproject.toml constraints.txt
	test -x $(BIN)/uv || ($(PYTHON) -m venv .venv && $(BIN)/pip install --quiet uv)
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv --constraints constraints.txt \
		--all-extras -r pyproject.toml --group dev
	touch $@

# Installing builds the page, so npm must be done with client_js by then.
.venv/installed: .venv/dependencies | client_js/node_modules/.installed
	$(BIN)/uv pip install --quiet --python .venv --no-deps --editable .
	touch $@

.PHONY: upgrade

upgrade: .venv/installed
	uv pip compile --quiet --upgrade --no-header --no-annotate --all-extras --group dev \
		--group docs --python .venv --output-file constraints.txt pyproject.toml

tests/stock/node_modules/.installed: tests/stock/package-lock.json
	cd tests/stock && npm ci --no-audit --no-fund --loglevel=error
	touch $@

client: client_js/dist/index.js

client_js/dist/index.js: .venv/installed client_js/build.js \
		$(shell find client_js/src -type f)
	cd client_js && npm run --silent build

# The client and the page are linted again only when something that they read has changed.
CLIENT_FILES := $(wildcard client_js/*.js*) $(shell find client_js/src)

lint-client: client_js/node_modules/.linted-client

client_js/node_modules/.linted-client: .venv/installed $(CLIENT_FILES)
	cd client_js && npm run --silent lint
	touch $@

page: $(PAGE)/main.js

$(PAGE)/main.js: .venv/installed $(shell find client_js/src client_js/page -type f)
	cd client_js && npm run --silent build:page -- ../$(PAGE)

lint-page: client_js/node_modules/.linted-page

client_js/node_modules/.linted-page: .venv/installed $(CLIENT_FILES) $(shell find client_js/page)
	cd client_js && npm run --silent lint:page
	touch $@

# The tests use a Chromium on PATH, or else Playwright's own. The headless shell is the lighter.
HAS_BROWSER := command -v chromium-headless-shell || command -v chromium

browser: system-browser .venv/dependencies
	$(HAS_BROWSER) || playwright install chromium

system-browser:
	-$(HAS_BROWSER) || test "$$(id -u)" != 0 || { apt-get update -qq \
		&& DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
			chromium-headless-shell fonts-dejavu-core; }

# After the browser, since apt runs one at a time. Without root, the tests get conda-forge's.
nginx: system-browser
	-command -v nginx || test -x /usr/sbin/nginx || test "$$(id -u)" != 0 || { apt-get update -qq \
		&& DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends nginx; }

# conda-forge has none, so only `extended` tests need it.
pgbouncer: nginx
	-command -v pgbouncer || test -x /usr/sbin/pgbouncer || test "$$(id -u)" != 0 \
		|| { apt-get update -qq \
		&& DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends pgbouncer; }

client_js/node_modules/.installed: client_js/package-lock.json
	cd client_js && npm ci --no-audit --no-fund --loglevel=error
	touch $@
