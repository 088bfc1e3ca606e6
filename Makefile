PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Most tests wait for a crawl much of the time, so there are more workers than cores.
WORKERS ?= 6
# The long tests mostly compute, so more workers would only bring each closer to its timeout.
test-long: WORKERS = 4
# A crawl's commits cost less on a tmpfs. It is used if it has 4 GB free and can hold programs.
TEST_TMPDIR ?= $(shell findmnt -nbo AVAIL,OPTIONS /dev/shm 2>/dev/null \
	| awk '$$1 > 4e9 && !/noexec/ { print "/dev/shm"; exit }')

# Without bytecode caches, every test worker would compile every module again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: crawl demo test test-long test-servers lint bench install

# make crawl ARGS="-a seeds=example.com -s JOBDIR=state"
crawl: install
	$(BIN)/scrapy crawl portal $(ARGS)

demo: install
	$(BIN)/python -m bench.demo.run $(ARGS)

test test-long: export PATH := $(PATH):$(abspath $(VENV))/tools/bin
test test-long: export PYTEST_DEBUG_TEMPROOT = $(TEST_TMPDIR)
test test-long: $(VENV)/.test
	$(BIN)/python -m tests.tools $(VENV)/tools
	$(BIN)/pytest -q -n $(WORKERS) --dist loadgroup -o tmp_path_retention_policy=failed \
		-m "$(if $(filter test,$@),not )long and not servers" $(ARGS)

test-servers: export PATH := $(PATH):$(abspath $(VENV))/tools/bin:$(abspath $(VENV))/servers/bin
test-servers: $(VENV)/.test
	$(BIN)/python -m tests.tools $(VENV)/tools
	$(BIN)/python -m tests.tools $(VENV)/servers --servers
	$(BIN)/pytest -q -n 3 --dist loadfile -m servers $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# make bench ARGS="speed --webs portal"; it needs nginx, and shows wget2 if that is installed
bench: export PATH := $(PATH):$(abspath $(VENV))/servers/bin
bench: $(VENV)/.bench
	$(BIN)/python -m bench $(ARGS)

install: $(VENV)/.install

$(VENV)/.install: pyproject.toml requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.test: $(VENV)/.install
	$(BIN)/pip install -q -e ".[test]"
	touch $@

$(VENV)/.bench: $(VENV)/.install bench/requirements.txt
	$(BIN)/pip install -q -r bench/requirements.txt
	touch $@
