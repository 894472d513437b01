# Each target installs what it needs into .venv, at the versions in requirements.lock.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python \
	-c requirements.lock
DEMO := y ~ x0 + x1 + x2 + x3 + x4 + x5 + f0 + f1 + offset(log(exposure))

.PHONY: demo test test-oldest test-spark dev lint docs race bench-smoke lock

demo: .venv/.base | lakes/demo
	$(BIN)/fastglm fit lakes/demo '$(DEMO)' --family poisson

test: .venv/.test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

# The same tests, on the oldest release that pyproject.toml allows of each dependency.
test-oldest: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-oldest
	$(BIN)/uv pip install --python .venv-oldest --resolution lowest-direct \
		--compile-bytecode -e '.[all]' --group test
	NUMBA_CACHE_DIR=$(CURDIR)/.venv-oldest/kernels .venv-oldest/bin/python -m pytest \
		-n auto --maxprocesses 4 --dist loadfile

# The SQL for Spark, on a local Spark. It needs Java 17 or later.
test-spark: .venv/.test
	$(INSTALL) 'pyspark>=3.4'
	FASTGLM_TEST_SPARK=1 $(BIN)/python -m pytest tests/model/test_spark.py

dev: .venv/.dev

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: dev
	$(BIN)/mkdocs build --strict

race: dev
	$(BIN)/python -m benchmarks.race

bench-smoke: dev
	$(BIN)/asv machine --yes --config benchmarks/asv.conf.json > /dev/null
	FASTGLM_BENCH_SIZE=smoke $(BIN)/asv run --config benchmarks/asv.conf.json \
		--python=same --show-stderr

# Keeps the versions that still fit; `make lock UPGRADE=--upgrade` takes the newest.
lock: | $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --no-header --no-annotate $(UPGRADE) \
		--all-extras --group dev pyproject.toml -o requirements.lock

lakes/demo: | .venv/.base
	$(BIN)/python -m data_gen insurance $@ --rows 1000000 --file-rows 250000 > /dev/null

$(BIN)/uv:
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c requirements.lock uv

.venv/.base: pyproject.toml requirements.lock | $(BIN)/uv
	$(INSTALL) -e .
	@touch $@

.venv/.test .venv/.dev: .venv/.%: pyproject.toml requirements.lock | $(BIN)/uv
	$(INSTALL) -e '.[all]' --group $*
	@touch $@
