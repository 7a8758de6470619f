PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-long lint bench bench-layouts bench-memory bench-scale bench-convergence bench-slow-links bench-kernels bench-recovery bench-pool bench-internet bench-dashboard bench-jax

demo: $(READY)
	$(BIN)/dtf launch --cpu-ranks 2 -m dtf.examples.gpt $(ARGS)

test: $(READY)
	$(BIN)/pytest -m "not long" --numprocesses 2 --dist loadfile $(ARGS)

test-long: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt deepspeed lightning
	$(BIN)/pytest -m long $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python benchmarks/overhead.py $(ARGS)

bench-layouts: $(READY)
	$(BIN)/python benchmarks/layouts.py $(ARGS)

bench-memory: $(READY)
	$(BIN)/python benchmarks/memory.py $(ARGS)

bench-scale: $(READY)
	$(BIN)/python benchmarks/scale.py $(ARGS)

bench-convergence: $(READY)
	$(BIN)/python benchmarks/convergence.py $(ARGS)

bench-slow-links: $(READY)
	$(BIN)/python benchmarks/slow_links.py $(ARGS)

bench-kernels: $(READY)
	$(BIN)/python benchmarks/kernels.py $(ARGS)

bench-recovery: $(READY)
	$(BIN)/python benchmarks/recovery.py $(ARGS)

bench-pool: $(READY)
	$(BIN)/python benchmarks/pool.py $(ARGS)

bench-internet: $(READY)
	$(BIN)/python benchmarks/internet.py $(ARGS)

bench-dashboard: $(READY)
	$(BIN)/python benchmarks/dashboard.py $(ARGS)

bench-jax: $(READY)
	$(BIN)/python benchmarks/jax_overhead.py $(ARGS)

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("dtf needs Python 3.10 or later: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[torch,pool,dev]"
	touch $@
