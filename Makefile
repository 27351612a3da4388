# Each target installs what it needs in .venv, or brings that up to date.
PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt csrc/CMakeLists.txt \
	$(filter csrc/%,$(NATIVE))
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt
# Idle OpenMP threads spin by default, and would starve the other process.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup
SLOW := toolchain or slow or slowest

.PHONY: conformance test test-slow test-all test-torch bench lint

conformance: .venv/with-conformance
	$(BIN)/qfast conformance $(ARGS)

test: .venv/installed
	$(PYTEST) -m 'not ($(SLOW))' $(ARGS)

test-slow: .venv/installed
	$(PYTEST) -m '$(SLOW)' $(ARGS)

test-all: .venv/installed
	$(PYTEST) $(ARGS)

test-torch: .venv/installed
	scripts/test-torch $(ARGS)

bench: .venv/with-bench
	$(BIN)/qfast bench $(ARGS)

# mypy and import-linter read the packages as they are installed, with conformance and bench
# inside qfast. -S keeps the editable install's import hook out of the way.
lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	rm -rf build/lint && mkdir -p build/lint
	cp -R qref qfast build_support examples pyproject.toml build/lint
	cp -R conformance bench build/lint/qfast
	cd build/lint && ../../$(BIN)/mypy --cache-dir ../mypy qref qfast build_support examples
	cd build/lint && PYTHONPATH=$$(echo ../../.venv/lib/python3*/site-packages) \
		../../$(BIN)/python -S ../../$(BIN)/lint-imports --no-cache

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/with-conformance: EXTRAS := conformance
.venv/with-bench: EXTRAS := bench,qtorch
.venv/with-conformance .venv/with-bench: $(BUILD_INPUTS) | $(BIN)/python
	$(INSTALL) --editable '.[$(EXTRAS)]'
	touch $@

.venv/installed: $(BUILD_INPUTS) | $(BIN)/python
	$(INSTALL) --editable '.[conformance,bench,qtorch,examples,safetensors,gguf,dev]'
	touch $@ .venv/with-conformance .venv/with-bench
