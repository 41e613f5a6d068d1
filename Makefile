PYTHON ?= python3
BIN := .venv/bin

# llama.cpp is compiled on the first install, and would use one core.
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell getconf _NPROCESSORS_ONLN)

.PHONY: demo test lint bench drills

demo: .venv/.installed
	$(BIN)/decisiond serve --demo $(ARGS)

test: .venv/.installed-dev
	$(BIN)/python -m tests.prepare
	$(BIN)/pytest --numprocesses 3 --dist loadfile $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --python-version 3.12 --package decisiond_worker
	$(BIN)/lint-imports

bench: .venv/.installed-dev
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/python -m benchmarks.race --server-weights Q8_0 F16 --chart docs/race.svg
	$(BIN)/python -m benchmarks.race lfm2-d1 --scale 3
	$(BIN)/python -m benchmarks.race lfm2-d1-omni --only photo --scale 10
	$(BIN)/python -m benchmarks.race lfm2-d1-omni-350m --only photo
	for name in overhead worker_overhead scaling fan_out interfaces schemas bulk families routes accuracy; do \
		$(BIN)/python -m benchmarks.$$name || exit; \
	done

drills: .venv/.installed-dev
	for name in cluster fuzz openapi limits chaos; do $(BIN)/python -m tests.drills.$$name || exit; done

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml gateway/requirements.txt workers/decisiond_worker/requirements.txt | $(BIN)/pip
	@echo "Installing into .venv. The first time, compiling llama.cpp takes some minutes."
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
