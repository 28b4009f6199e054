PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
DATA ?= ../shared/data
PYTEST := $(BIN)/pytest -q -n 2 --dist loadfile
CLIENT := tests/opcua_client

.PHONY: demo test test-quick lint bench programs

demo: .venv/.product
	$(BIN)/machinear demo

test: lint programs
	$(PYTEST)

test-quick: .venv/.tools
	$(PYTEST) -m 'not browser and not server'

lint: .venv/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.tools .venv-peer/.ready programs
	$(BIN)/python -m benchmarks --data $(DATA) $(ONLY)

programs: $(if $(shell command -v npm),$(CLIENT)/node_modules/.package-lock.json)
	@sh .ci/programs

$(CLIENT)/node_modules/.package-lock.json: $(CLIENT)/package-lock.json
	cd $(CLIENT) && npm ci --ignore-scripts --no-audit --no-fund --loglevel error

.venv/.created: .python-version
	@$(PYTHON) -c '' 2>/dev/null || { \
	  echo "$(PYTHON) was not found. Install Python $(PYTHON_VERSION) (for example: uv python install $(PYTHON_VERSION))," \
	    "or name its interpreter: make PYTHON=PATH" >&2; exit 1; }
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install -q uv
	touch $@

.venv/.product: pyproject.toml .venv/.created
	$(BIN)/uv pip install -q -p .venv --compile-bytecode -e .
	touch $@

.venv/.tools: pyproject.toml .venv/.created
	$(BIN)/uv pip install -q -p .venv --compile-bytecode -e '.[dev]'
	touch $@ .venv/.product

.venv-peer/.ready: benchmarks/peer-requirements.txt .venv/.created
	$(BIN)/uv venv -q --clear -p $(BIN)/python $(@D)
	$(BIN)/uv pip install -q -p $(@D) --compile-bytecode -r $<
	touch $@
