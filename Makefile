PYTHON ?= python3
BIN = .venv/bin
# Set PIP_OPTIONS to pass pip an index, such as PyTorch's CPU-only one.
INSTALL = -m pip install --quiet --disable-pip-version-check $(PIP_OPTIONS)
TEST = -m pytest --numprocesses=2 --quiet

.PHONY: demo test lint lab notebooks test-notebooks test-browser test-packaging test-gpt2 test-tl4 fuzz bench

demo: .venv/installed
	$(BIN)/interp report first-unique -o report.html

test: lint
	$(BIN)/python $(TEST)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lab: .venv/installed
	$(BIN)/jupyter lab --allow-root challenges

notebooks: .venv/installed
	$(BIN)/python notebooks/build.py

test-notebooks test-browser test-packaging test-gpt2: test-%: .venv/installed
	$(BIN)/python $(TEST) -m $*

test-tl4: .venv-tl4/installed
	.venv-tl4/bin/python $(TEST) -m "not browser and not packaging"

fuzz: .venv/installed
	INTERP_FUZZ_EXAMPLES=2000 $(BIN)/python $(TEST) -k "fuzzed or any_names or with_cycles"

bench: .venv/installed
	$(BIN)/python -m benchmarks

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) --constraint constraints.txt --editable ".[dev]"
	touch $@

.venv-tl4/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-tl4
	.venv-tl4/bin/python $(INSTALL) $$(grep ^torch constraints.txt) "transformer-lens>=4,<5" --editable ".[dev]"
	touch $@
