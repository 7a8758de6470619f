PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
DEMO_READY := .venv/.demo-ready
STANDIN_READY := .venv-standin/.ready
ON_STANDIN := .venv-standin/bin/python -m tests.standin_gpu

.NOTPARALLEL:
.PHONY: demo test test-slow test-standin test-all test-long gpu-check gpu-rehearsal lint docs bench

demo: $(DEMO_READY)
	$(BIN)/dtf launch --cpu-ranks 2 -m dtf.examples.gpt $(ARGS)

# Sandboxed jobs cannot write bytecode, and some machines forbid it. Thousands of processes would each compile dtf.
test: $(READY)
	$(BIN)/python -m compileall -q src tests
	$(BIN)/pytest -m "not (slow or long or gpu or standin)" --numprocesses 2 --dist loadfile $(ARGS)

test-slow: $(READY)
	$(BIN)/python -m compileall -q src tests
	$(BIN)/pytest -m "slow and not long" --numprocesses 2 --dist loadfile $(ARGS)

test-standin: $(STANDIN_READY)
	$(ON_STANDIN) pytest tests/standin_gpu -m "not long" --numprocesses 2 --dist worksteal $(ARGS)

test-all: test test-standin test-slow

test-long: $(READY) $(STANDIN_READY)
	$(BIN)/pip install --quiet --constraint constraints.txt deepspeed lightning
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps torchao
	$(BIN)/pytest -m "long and not standin" $(ARGS)
	$(ON_STANDIN) pytest tests/standin_gpu -m long

gpu-rehearsal: $(STANDIN_READY)
	$(ON_STANDIN) python -m tests.gpu.check --seconds 3600 --jobs 2 $(ARGS)

# With the machine's own Python and torch, from the source tree. It installs nothing.
gpu-check:
	$(PYTHON) -m tests.gpu.check $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/python docs/tools/reference.py > docs/reference.md
	$(BIN)/mkdocs build

# Every CPU figure of docs/benchmarks.md, in its order. It takes hours, and root for the hosts in namespaces.
bench: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt lightning trl
	$(MAKE) bench-overhead ARGS=
	$(MAKE) bench-overhead ARGS="--model mlp"
	$(MAKE) bench-overhead ARGS="--model mlp --ranks 1"
	$(MAKE) bench-layouts bench-start bench-checkpoint bench-checkpoint-hosts bench-recovery bench-memory ARGS=
	$(MAKE) bench-planner bench-scaling ARGS=
	$(MAKE) bench-growth bench-gigabit bench-slow-links bench-convergence ARGS=
	$(MAKE) bench-convergence ARGS="--model cnn"
	$(MAKE) bench-slow-links ARGS="--mbit 10000 --steps 0 --turns 30 --contenders dtf dtf:True"
	$(MAKE) bench-codec-kernels bench-pool bench-internet bench-dashboard bench-jax-overhead bench-many-hosts ARGS=
	$(MAKE) bench-finetune ARGS=
	$(BIN)/pytest -m long -s tests/launch/test_chaos.py

# One of benchmarks/, such as bench-slow-links.
bench-%: $(READY)
	$(BIN)/python benchmarks/$(subst -,_,$*).py $(ARGS)

$(DEMO_READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("dtf needs Python 3.10 or later: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[torch]"
	touch $@

$(READY): $(DEMO_READY)
	$(BIN)/pip install --constraint constraints.txt --editable ".[torch,pool,dev]"
	touch $@

$(STANDIN_READY): tests/standin_gpu/requirements.txt
	test -x .venv-standin/bin/pip || $(PYTHON) -m venv .venv-standin
	.venv-standin/bin/pip install --requirement $<
	touch $@
